// Shared libraries that bring eager modules, operators or C++ classes.
#pragma once

#include <filesystem>
#include <string_view>

#include "absl/status/status.h"

namespace torchd {

// Runs the library's code, and keeps it loaded for good. Call it before any model is loaded.
absl::Status LoadLibrary(const std::filesystem::path& path);

// The error for a module that needs `name`, which no library has registered.
absl::Status MissingFromLibraries(std::string_view what, std::string_view name);

}  // namespace torchd
