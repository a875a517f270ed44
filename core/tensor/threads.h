#pragma once

namespace torchd {

// Sets how many threads LibTorch's operators use when the calling thread runs them. Also sends that
// thread's LibTorch warnings to the log.
void SetOperatorThreads(int count);

// For a thread that loads or frees versions. It yields to serving, but still gets about a tenth of
// a busy core, so that a swap finishes under full load. This cannot be undone without privilege.
void BecomeBackgroundThread();

}  // namespace torchd
