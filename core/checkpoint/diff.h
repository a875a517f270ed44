// How one set of weights differs from another.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/base/status.h"
#include "core/format/contents.h"
#include "core/tensor/distance.h"

namespace torchd {

struct TensorChange {
  std::string name;
  std::optional<TensorType> before;  // nullopt if that side lacks the tensor
  std::optional<TensorType> after;
  Distance distance;  // over the rows that both have
};

struct TextChange {
  std::string key;
  std::optional<std::string> before;
  std::optional<std::string> after;
};

struct WeightsDiff {
  std::vector<TensorChange> tensors;  // in order of name
  int64_t unchanged = 0;
};

// Reads tensors in pieces, so it needs little memory.
absl::StatusOr<WeightsDiff> DiffWeights(const Contents& before, const Contents& after);

std::vector<TextChange> DiffTexts(const Metadata& before, const Metadata& after);

}  // namespace torchd
