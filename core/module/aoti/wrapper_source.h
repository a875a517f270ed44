// Facts that only a package's generated C++ source reveals. Internal to core/module/aoti.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/status.h"
#include "core/module/aoti/input_rules.h"

namespace torchd {

struct PackageConstant {
  enum class Role : uint8_t { kParameter, kBuffer, kOther };

  std::string variable;  // its name in the code
  std::string name;      // its name in the state dict
  Role role = Role::kOther;
  bool may_be_written = false;
};

struct WrapperFacts {
  std::vector<InputRule> inputs;           // named as in the code, such as "arg3_1"
  std::vector<PackageConstant> constants;  // excludes those computed by constant folding
  bool folds = false;                      // whether constant folding computes any
  size_t output_count = 0;
  bool has_nonlinear_sizes = false;  // it multiplies two dynamic sizes, or divides one
  // An input's layout is not stated, and it has two dynamic strides, whose order no check shows.
  bool has_unordered_strides = false;
  std::string training_operator;  // dropout or batch norm, if the code has it in train mode
};

// Fails rather than guess: a wrong rule would let a request read outside its tensors.
absl::StatusOr<WrapperFacts> ReadWrapperSource(std::string_view source);

bool MultipliesSizes(std::string_view kernel_source);

}  // namespace torchd
