#include "core/checkpoint/declared_ties.h"

#include <algorithm>
#include <utility>

#include "core/base/text.h"
#include "core/tensor/convert.h"

namespace torchd {

absl::StatusOr<StateSpec> WithDeclaredTies(StateSpec spec, const FitOptions& options) {
  for (const auto& [other, name] : options.tied) {
    const auto tensor = std::ranges::find(spec.tensors, name, &TensorSpec::name);
    const auto own = std::ranges::find(spec.tensors, other, &TensorSpec::name);
    if (tensor == spec.tensors.end() || options.tied.contains(name) ||
        (own != spec.tensors.end() && own->type != tensor->type)) {
      return InvalidArgument(
          "checkpoint.tied maps ", Quote(other), " to ", Quote(name),
          "; expected another name for a tensor of the module, mapped to one that is "
          "not mapped itself");
    }
    TensorSpec twin = *tensor;
    twin.name = other;
    twin.filled_by = {name};
    for (const auto& [sibling, its_name] : options.tied) {
      if (its_name == name && sibling != other) twin.filled_by.push_back(sibling);
    }
    twin.same_as = twin.filled_by;
    tensor->filled_by.push_back(other);
    tensor->same_as.push_back(other);
    if (own == spec.tensors.end()) {
      spec.tensors.push_back(std::move(twin));
    } else {
      own->filled_by.insert(own->filled_by.end(), twin.filled_by.begin(), twin.filled_by.end());
      own->same_as.insert(own->same_as.end(), twin.same_as.begin(), twin.same_as.end());
    }
  }
  return spec;
}

absl::Status MergeDeclaredTies(const StateSpec& spec, const FitOptions& options,
                               StateDict& weights) {
  for (const auto& [other, name] : options.tied) {
    const auto twin = weights.extract(other);
    if (twin.empty()) continue;
    const at::Tensor& kept = weights.emplace(name, twin.mapped()).first->second;
    if (!kept.is_same(twin.mapped()) && BytesOf(kept) != BytesOf(twin.mapped())) {
      return InvalidArgument("the config ties ", Quote(other), " to ", Quote(name),
                             ", but they differ in the checkpoint");
    }
  }
  for (const TensorSpec& tensor : spec.tensors) {
    const auto tie = options.tied.find(tensor.name);
    if (tie != options.tied.end() && weights.contains(tie->second))
      weights[tensor.name] = weights[tie->second];
  }
  return absl::OkStatus();
}

}  // namespace torchd
