// Merges a partial checkpoint into a full one, or selects some of a checkpoint's tensors.
#pragma once

#include <span>
#include <string>

#include "core/base/status.h"
#include "core/checkpoint/fit.h"
#include "core/format/contents.h"

namespace torchd {

struct FittedDict {
  Contents dict;
  Fit fit;
};

// `base`, with its tensors and metadata overridden by those of `update`. Tensors that the module
// uses get the module's names; other tensors of `base` are kept unchanged.
FittedDict Merge(const StateSpec& spec, const FittedDict& base, const FittedDict& update);

// The tensors that match any of `patterns`. Fails if a pattern matches no tensor.
absl::StatusOr<Contents> Subset(Contents dict, std::span<const std::string> patterns);

}  // namespace torchd
