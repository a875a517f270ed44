// What a module's state dict holds, which checkpoints are fitted against.
#pragma once

#include <string>
#include <vector>

#include "core/format/dtype.h"

namespace torchd {

struct TensorSpec {
  std::string name;
  TensorType type;
  bool is_parameter = true;
  bool optional = false;               // the module can do without it
  bool has_infinity = false;           // in the module's own weights
  std::vector<std::string> filled_by;  // tied tensors, any of which gives this one all its values
  std::vector<std::string> same_as;    // those of them that are laid out as it is, too
  bool has_diverged = false;           // its own values would make answers NaN
  // Set if the code never reads the tensor, but reads others that may derive from these values.
  std::string fixed_digest;
  bool may_be_in_constants = false;  // or else only in buffers, which a checkpoint can replace
};

struct StateSpec {
  std::vector<TensorSpec> tensors;
  std::string fixed_reason;         // why no checkpoint can replace the weights; empty if one can
  bool needs_checkpoint = false;    // the module has no values of its own for its parameters
  std::vector<std::string> unused;  // patterns for tensors that its checkpoints are known to add
  bool is_compiled = false;      // so it lacks unused tensors, and all but one name of a tied one
  bool may_inline = false;       // its code may hold the values of tensors that IsInlinable
  bool has_nan_in_code = false;  // in the constants that freezing has made of its weights
};

inline bool IsInlinable(const Shape& shape) {
  return shape.empty() || (shape.size() == 1 && shape[0] <= 8);
}

}  // namespace torchd
