// Some of a checkpoint's tensors: laid over another, or picked out.
#pragma once

#include <span>
#include <string>

#include "absl/status/statusor.h"

#include "core/checkpoint/fit.h"
#include "core/format/contents.h"

namespace torchd {

// A flat dict, and how it fits the module.
struct FittedDict {
  Contents dict;
  Fit fit;
};

// `base` with the tensors and metadata of `update` in place of its own. What the module uses gets
// the module's names; whatever else `base` has stays.
FittedDict Merge(const StateSpec& spec, const FittedDict& base, const FittedDict& update);

// The tensors that match a pattern. Each pattern must match one.
absl::StatusOr<Contents> Subset(Contents dict, std::span<const std::string> patterns);

}  // namespace torchd
