// What a package's code assumes about its inputs, and never checks. Internal to core/module/aoti.
#pragma once

#include <cstdint>
#include <limits>
#include <set>
#include <string>
#include <vector>

#include "ATen/core/Tensor.h"
#include "absl/status/statusor.h"

#include "core/module/aoti/size_expression.h"
#include "core/module/signature.h"

namespace torchd {

struct InputRule {
  struct Dimension {
    SizeExpression size;
    int64_t least = 0;
    int64_t most = std::numeric_limits<int64_t>::max();
  };

  std::string name;
  DType dtype{};
  std::vector<Dimension> dimensions;
  std::vector<SizeExpression> strides;  // empty: row-major
};

// The compiler takes every dynamic size to be at least 2, whatever it was exported for.
inline constexpr int64_t kAssumedLeast = 2;

// The smallest sizes that the code was compiled for.
Symbols SmallestSizes(const std::vector<InputRule>& rules);
Shape ShapeAt(const InputRule& rule, const Symbols& sizes);

// Each has its dtype, its fixed sizes, and its smallest shape as an example.
std::vector<ValueSpec> SpecsOf(const std::vector<InputRule>& rules);

// Checks dtypes and sizes, also against each other, and lays each tensor out as the code expects.
// For the symbols in `may_be_one`, 1 passes for kAssumedLeast. May throw.
// REQUIRES: there is a tensor for each rule.
absl::Status Conform(const std::vector<InputRule>& rules, const std::set<std::string>& may_be_one,
                     std::vector<at::Tensor>& inputs);

}  // namespace torchd
