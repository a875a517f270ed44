// The kernels that oneDNN compiles for each shape, which all models share.
#pragma once

namespace torchd {

// Frees them all. Those that are still needed are compiled again. False if there were none.
// Thread-safe.
bool ForgetKernels();

}  // namespace torchd
