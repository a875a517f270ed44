// What a package's code assumes about its inputs, and never checks. Internal to core/module/aoti.
#pragma once

#include <cstdint>
#include <limits>
#include <set>
#include <string>
#include <vector>

#include "ATen/core/Tensor.h"

#include "core/base/status.h"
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

// AOTInductor assumes that every dynamic size is at least 2, whatever range it was exported for.
inline constexpr int64_t kAssumedLeast = 2;

// The smallest sizes that the code was compiled for.
Symbols SmallestSizes(const std::vector<InputRule>& rules);
Shape ShapeAt(const InputRule& rule, const Symbols& sizes);

// Each spec has the input's dtype, its fixed sizes, and its smallest shape as an example.
std::vector<ValueSpec> SpecsOf(const std::vector<InputRule>& rules);

// Checks the inputs' dtypes and sizes, and gives each tensor the strides that the code expects. The
// symbols in `may_be_one` may be 1 despite kAssumedLeast. May throw.
// REQUIRES: there is a tensor for each rule.
absl::Status Conform(const std::vector<InputRule>& rules, const std::set<std::string>& may_be_one,
                     std::vector<at::Tensor>& inputs);

}  // namespace torchd
