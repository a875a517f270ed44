#pragma once

#include <filesystem>
#include <vector>

#include "absl/status/statusor.h"

#include "client/cpp/client.h"
#include "core/format/shards.h"

namespace torchd::client {

// Refuses a file that is not written to its end.
absl::StatusOr<SharedBytes> OpenToSend(const std::filesystem::path& path,
                                       const PushOptions& options);

// The files of a model folder that the daemon would read, or a lone module file, under the names
// that they have in a model folder.
absl::StatusOr<std::vector<NamedBytes>> OpenModelFiles(const std::filesystem::path& path,
                                                       const PushOptions& options);

}  // namespace torchd::client
