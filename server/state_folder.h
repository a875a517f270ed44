// Where the store is when no flag says.
#pragma once

#include <filesystem>
#include <vector>

#include "absl/status/statusor.h"

namespace torchd {

// The folder under $XDG_STATE_HOME/torchd that has served any of `paths` before, by the name that
// it was given or by where its links led; or else a new one. Fails if several have.
// REQUIRES: there are paths, and they exist.
absl::StatusOr<std::filesystem::path> DefaultStateFolder(
    const std::vector<std::filesystem::path>& paths);

// Lets DefaultStateFolder find `folder` by these paths too. REQUIRES: the caller has its lock.
absl::Status RememberPaths(const std::filesystem::path& folder,
                           const std::vector<std::filesystem::path>& paths);

}  // namespace torchd
