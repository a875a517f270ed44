// What a package's code assumes about its inputs, and never checks. Internal to core/module/aoti.
#pragma once

#include <cstdint>
#include <limits>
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

// Each has its dtype, its fixed sizes, and the smallest shape that it was compiled for.
std::vector<ValueSpec> SpecsOf(const std::vector<InputRule>& rules);

// Checks dtypes and sizes, also against each other, and lays each tensor out as the code expects.
// May throw. REQUIRES: there is a tensor for each rule.
absl::Status Conform(const std::vector<InputRule>& rules, std::vector<at::Tensor>& inputs);

}  // namespace torchd
