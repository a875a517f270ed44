// How one version of a model differs from another. Both functions block.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"

#include "core/serving/model.h"

namespace torchd {

// Tensors are compared as the module gets them: under its names, and in its dtypes.
absl::StatusOr<VersionDiff> DiffDrafts(const Model& model, const Draft& before, const Draft& after);

// 0 is the current version.
absl::StatusOr<VersionDiff> DiffVersions(const Model& model, int64_t before, int64_t after);

}  // namespace torchd
