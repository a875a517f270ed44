// How one version of a model differs from another.

#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/base/status.h"
#include "core/checkpoint/diff.h"
#include "core/loading/version_files.h"
#include "core/serving/model_status.h"

namespace torchd {

struct VersionDiff {
  int64_t before = 0;
  int64_t after = 0;
  bool module_changed = false;
  std::vector<TextChange> config;
  std::vector<TextChange> metadata;
  std::vector<TextChange> assets;
  WeightsDiff weights;
  std::string weights_problem;  // why the weights could not be compared
};

// Compares tensors as the module gets them: under its names, and in its dtypes. A module that
// `serving` has in memory is not loaded again. Blocks.
absl::StatusOr<VersionDiff> DiffDrafts(const VersionFiles& files, const ModelStatus& serving,
                                       const Draft& before, const Draft& after);

}  // namespace torchd
