// Detects files that are still being written, or whose writer died.
#pragma once

#include <filesystem>

#include "core/base/status.h"
#include "core/format/contents.h"

namespace torchd {

// Whether the file is sparse, as it is when a writer sets its size first and fills it later.
bool HasHoles(const std::filesystem::path& path);

// Like OpenFile, but reads fail once the file is modified in place. Replacing or removing the file
// does not affect them.
absl::StatusOr<SharedBytes> OpenUnchangingFile(const std::filesystem::path& path);

}  // namespace torchd
