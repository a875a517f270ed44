// Shared libraries that bring eager modules, operators or C++ classes.
#pragma once

#include <filesystem>

#include "core/base/status.h"

namespace torchd {

// Loads the library, and never unloads it. Call this before any model is loaded.
absl::Status LoadLibrary(const std::filesystem::path& path);

// If a module failed to load for lack of an operator or a C++ class, says how to provide it.
// LibTorch reports this only as text, which chooses nothing but the wording of the message.
absl::Status RewordIfLibraryIsMissing(const absl::Status& failure);

}  // namespace torchd
