// What a module's state dict holds, which checkpoints are fitted against.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/format/dtype.h"

namespace torchd {

// How a layer that an adapter can change holds its weight.
enum class LinearWeight : uint8_t { kNone, kOutputsByInputs, kInputsByOutputs, kAlsoUsedElsewhere };

struct TensorSpec {
  std::string name;
  TensorType type;
  bool is_parameter = true;
  bool optional = false;               // the module can do without it
  bool has_infinity = false;           // in the module's own weights
  std::vector<std::string> filled_by;  // tied tensors that hold all of this tensor's values
  std::vector<std::string> same_as;    // those of `filled_by` that have the same layout
  bool has_diverged = false;           // the module's own values would make answers NaN
  // Set if the code never reads this tensor, but reads values that may have been derived from it.
  std::string fixed_digest;
  bool may_be_in_constants = false;  // if false, such values are only in buffers
  LinearWeight linear = LinearWeight::kNone;
};

struct StateSpec {
  std::vector<TensorSpec> tensors;
  std::string fixed_reason;         // why no checkpoint can replace the weights; empty if one can
  bool needs_checkpoint = false;    // the module has no values of its own for its parameters
  std::vector<std::string> unused;  // patterns for tensors that its checkpoints are known to add
  std::map<std::string, std::string> aliases;  // rename rules for names that it is known by
  bool has_fixed_sizes = false;  // its tensors' sizes are in its code, so none may grow
  bool is_compiled = false;      // so it omits unused tensors, and aliases of tied ones
  bool may_inline = false;       // tensors that pass IsInlinable may be compiled in
  bool has_nan_in_code = false;  // freezing made constants of weights that have NaN
};

inline bool IsInlinable(const Shape& shape) {
  return shape.empty() || (shape.size() == 1 && shape[0] <= 8);
}

}  // namespace torchd
