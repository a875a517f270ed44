// Reads a fitted checkpoint's values, and checks them.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "core/checkpoint/checkpoint.h"
#include "core/checkpoint/fit.h"
#include "core/tensor/kind.h"

namespace torchd {

// The tensors that `fit` takes from `dict`, in its order, under the module's names and in its
// dtypes. `dict` is what DictAt gives for the fit's key.
absl::StatusOr<Contents> Fitted(const StateSpec& spec, const Fit& fit, const Contents& dict);

// Adds the module's other names for the tensors that `fitted` has.
void AddTiedNames(const StateSpec& spec, Contents& fitted);

// Reads the result of Fitted. `kinds` is as for ReadTensors.
absl::StatusOr<StateDict> ReadFitted(const StateSpec& spec, const Fit& fit, const Contents& dict,
                                     const KindHierarchy* kinds);

struct NonFiniteTensors {
  std::vector<std::string> with_nan;
  std::vector<std::string> with_infinity;
  std::vector<std::string> negative_variances;  // which make every answer NaN
};

bool IsNegativeVariance(const std::string& name, const at::Tensor& tensor);

// REQUIRES: the tensors came from ReadFitted.
NonFiniteTensors FindNonFinite(const StateDict& weights);

// Refuses any NaN, and an infinity in a tensor that has none in the module's own weights and is not
// in `infinite_before`. Masks hold infinities on purpose.
absl::Status CheckFinite(const NonFiniteTensors& found, const StateSpec& spec,
                         const std::vector<std::string>& infinite_before);

// May throw.
std::string DigestOfValues(const at::Tensor& tensor);

// Refuses other values for a tensor that has a `fixed_digest`, unless it matches one of `unused`.
// REQUIRES: the tensors came from ReadFitted.
absl::Status CheckFixedTensors(const StateDict& weights, const StateSpec& spec,
                               const std::vector<std::string>& unused);

}  // namespace torchd
