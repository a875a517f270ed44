// Reads a version's files into memory. Optimising, warming up and gating come afterwards.

#pragma once

#include <string>

#include "core/base/status.h"
#include "core/loading/version_files.h"
#include "core/version/version.h"

namespace torchd {

// Checks what is new in the draft, and completes its record in the result. If `sibling` has the
// same module, the two versions share it, along with the code that LibTorch has optimised for it.
// `sibling` may be null.
absl::StatusOr<Version> LoadVersion(const VersionFiles& files, const Draft& draft,
                                    const Version* sibling);

// A TorchScript file with a stored version's weights inside.
absl::StatusOr<std::string> ExportVersion(const VersionFiles& files, const VersionRecord& record);

}  // namespace torchd
