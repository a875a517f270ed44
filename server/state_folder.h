// Finds the default state folder.
#pragma once

#include <filesystem>
#include <vector>

#include "core/base/status.h"

namespace torchd {

// The folder under $XDG_STATE_HOME/torchd that has served any of `paths` before, either as given or
// with links resolved. If none has, a new folder. Fails if several have.
// REQUIRES: there are paths, and they exist.
absl::StatusOr<std::filesystem::path> DefaultStateFolder(
    const std::vector<std::filesystem::path>& paths);

// Lets DefaultStateFolder find `folder` by these paths too.
// REQUIRES: the caller holds the folder's lock.
absl::Status RememberPaths(const std::filesystem::path& folder,
                           const std::vector<std::filesystem::path>& paths);

}  // namespace torchd
