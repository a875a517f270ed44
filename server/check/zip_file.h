#pragma once

#include <filesystem>

#include "core/base/status.h"

namespace torchd {

// Writes the archive's files into `folder`, as plain files that are all inside it.
absl::Status Unzip(const std::filesystem::path& archive, const std::filesystem::path& folder);

}  // namespace torchd
