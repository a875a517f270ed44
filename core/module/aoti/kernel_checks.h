// Keeps a package's failed index checks from ending the process. Internal to core/module/aoti.
#pragma once

#include <filesystem>
#include <string>

#include "absl/status/status.h"

namespace torchd {

// A kernel throws when an index, such as a token id, is out of range. Inside an OpenMP region that
// is std::terminate. This loads the library and points its imports at functions that leave the
// region instead. It works on what GCC compiled; `is_safe` says whether it sufficed.
absl::Status GuardKernelChecks(const std::filesystem::path& library, bool& is_safe);

// The first check to fail in a parallel kernel since this thread last asked; empty if none did. The
// run has gone on without its remaining parallel kernels, so its outputs mean nothing.
std::string TakeFailedKernelCheck();

}  // namespace torchd
