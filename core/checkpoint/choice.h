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

// The tensors under `key` as a flat dict. The key may end in a prefix of their names, such as
// "ema". The scalars around them become metadata, as docs/reference/checkpoints.md says.
absl::StatusOr<Contents> DictAt(const Contents& contents, const std::string& key);

// DictAt for the fit's key, with the weight norms folded that the fit needs folded.
absl::StatusOr<Contents> DictFor(const StateSpec& spec, const Contents& contents, const Fit& fit);

}  // namespace torchd
