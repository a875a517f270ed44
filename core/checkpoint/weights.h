// Reads a fitted checkpoint's values, and checks them.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "core/checkpoint/checkpoint.h"
#include "core/checkpoint/fit.h"
#include "core/tensor/kind.h"

namespace torchd {

// The tensors that `fit` takes from `file`, under the module's names and in its dtypes, with
// the kinds that the file gives them.
absl::StatusOr<StateDict> ReadFitted(const StateSpec& spec, const Fit& fit, const ByteSource& file,
                                     const SafetensorsHeader& header, const KindHierarchy& kinds);

struct NonFiniteTensors {
  std::vector<std::string> with_nan;
  std::vector<std::string> with_infinity;
};

// REQUIRES: the tensors came from ReadFitted.
NonFiniteTensors FindNonFinite(const StateDict& weights);

// Refuses any NaN, and an infinity in a tensor that has none in the module's own weights and is not
// in `infinite_before`. Masks hold infinities on purpose.
absl::Status CheckFinite(const NonFiniteTensors& found, const StateSpec& spec,
                         const std::vector<std::string>& infinite_before);

}  // namespace torchd
