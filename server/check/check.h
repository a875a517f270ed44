// torchd --check: what can be served from some paths, found by loading it.
#pragma once

#include <filesystem>
#include <ostream>
#include <span>

#include "core/base/status.h"

namespace torchd {

// Writes a report, and returns whether everything can be served. It keeps nothing, and leaves any
// state folder alone.
absl::StatusOr<bool> Check(std::span<const std::filesystem::path> paths, std::ostream& out);

}  // namespace torchd
