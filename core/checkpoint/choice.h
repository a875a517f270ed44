// Finds the weights in a checkpoint that holds more: optimizer state, an average, a step count.
#pragma once

#include <string>

#include "core/base/status.h"
#include "core/checkpoint/fit.h"
#include "core/format/contents.h"

namespace torchd {

// Fits the dict that `options.key` names, or else the only dict that could be the module's weights.
absl::StatusOr<Fit> FitCheckpoint(const StateSpec& spec, const Contents& contents,
                                  const FitOptions& options);

// The tensors under `key` as a flat dict. The scalars around them become metadata, as
// docs/reference/checkpoints.md says.
absl::StatusOr<Contents> DictAt(const Contents& contents, const std::string& key);

}  // namespace torchd
