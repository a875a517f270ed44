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

absl::Status MergeDeclaredTies(const StateSpec& spec, const FitOptions& options, Contents& fitted) {
  std::vector<StoredTensor>& tensors = fitted.tensors;
  const auto find = [&](const std::string& name) {
    return std::ranges::find(tensors, name, &StoredTensor::name);
  };
  for (const auto& [other, name] : options.tied) {
    const auto twin = find(other);
    const auto kept = find(name);
    if (twin == tensors.end()) continue;
    if (kept == tensors.end()) {
      twin->name = name;
      continue;
    }
    ABSL_ASSIGN_OR_RETURN(const bool are_equal, kept->data == twin->data
                                                    ? true
                                                    : HaveSameBytes(*kept->data, *twin->data));
    if (!are_equal) {
      return InvalidArgument("the config ties ", Quote(other), " to ", Quote(name),
                             ", but they differ in the checkpoint");
    }
    tensors.erase(twin);
  }
  for (const TensorSpec& tensor : spec.tensors) {
    const auto tie = options.tied.find(tensor.name);
    if (tie == options.tied.end() || find(tie->second) == tensors.end()) continue;
    StoredTensor twin = *find(tie->second);
    twin.name = tensor.name;
    tensors.push_back(std::move(twin));
  }
  return absl::OkStatus();
}

}  // namespace torchd
