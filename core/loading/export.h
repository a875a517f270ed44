#pragma once

#include <string>

#include "absl/status/statusor.h"

#include "core/loading/version_files.h"

namespace torchd {

// A stored version's program or TorchScript file, with its weights inside.
absl::StatusOr<std::string> ExportVersion(const VersionFiles& files, const VersionRecord& record);

}  // namespace torchd
