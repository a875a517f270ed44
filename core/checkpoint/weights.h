// Reads a fitted checkpoint's values, and checks them.
#pragma once

#include <string>
#include <vector>

#include "core/base/status.h"
#include "core/checkpoint/checkpoint.h"
#include "core/checkpoint/fit.h"
#include "core/tensor/kind.h"

namespace torchd {

// The tensors that `fit` selects from `dict`, in the dict's order, with the module's names and
// dtypes. `dict` is the result of DictFor.
absl::StatusOr<Contents> Fitted(const StateSpec& spec, const Fit& fit, const Contents& dict);

// Adds each tied tensor of `fitted` under the module's other names for it.
void AddTiedNames(const StateSpec& spec, Contents& fitted);

// Reads the result of Fitted. `kinds` is as for ReadTensors.
absl::StatusOr<StateDict> ReadFitted(Contents fitted, const KindHierarchy* kinds);

struct NonFiniteTensors {
  std::vector<std::string> with_nan;
  std::vector<std::string> with_infinity;
  std::vector<std::string> negative_variances;  // which make every answer NaN

  void Add(const NonFiniteTensors& more);
};

bool IsNegativeVariance(const std::string& name, const at::Tensor& tensor);

// REQUIRES: the tensors came from ReadFitted.
NonFiniteTensors FindNonFinite(const StateDict& weights);

// Refuses NaN, negative variances and new infinities. Masks hold infinities on purpose, so a tensor
// may have them if it does in the module's own weights, or if it is in `infinite_before`.
absl::Status CheckFinite(const NonFiniteTensors& found, const StateSpec& spec,
                         const std::vector<std::string>& infinite_before);

// May throw.
std::string DigestOfValues(const at::Tensor& tensor);

// Refuses a change to a tensor that has a `fixed_digest`, unless its name matches `unused`.
absl::Status CheckFixedTensors(const Contents& fitted, const StateSpec& spec,
                               const std::vector<std::string>& unused);

}  // namespace torchd
