// The cache of kernels that oneDNN compiles for each shape. All models share it.
#pragma once

namespace torchd {

// Empties the cache, and returns false if it was already empty. Thread-safe.
bool ForgetKernels();

}  // namespace torchd
