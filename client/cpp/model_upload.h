#pragma once

#include <filesystem>
#include <vector>

#include "absl/status/statusor.h"

#include "core/format/shards.h"

namespace torchd::client {

// The files of a model folder that the daemon would read, or a lone module file, under the names
// that they have in a model folder.
absl::StatusOr<std::vector<NamedBytes>> OpenModelFiles(const std::filesystem::path& path);

}  // namespace torchd::client
