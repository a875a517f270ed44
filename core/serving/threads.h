#pragma once

#include <filesystem>

namespace torchd {

// The CPUs that this process can keep busy: the smaller of its affinity mask and its cgroup quota
// (v1 or v2, rounded down), and at least 1. /proc and /sys are looked for under `root`.
int UsableCpus(const std::filesystem::path& root = "/");

// How many threads LibTorch's operators use when the calling thread runs them. It also sends
// that thread's LibTorch warnings to the log.
void SetOperatorThreads(int count);

// For a thread that loads or frees versions. It yields to serving, but still gets about a tenth of
// a busy core, so that a swap finishes under full load. This cannot be undone without privilege.
void BecomeBackgroundThread();

}  // namespace torchd
