#include "core/checkpoint/weights.h"

#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"

#include "core/base/text.h"
#include "core/format/floats.h"
#include "core/format/sha256.h"
#include "core/tensor/convert.h"

namespace torchd {

absl::StatusOr<Contents> Fitted(const StateSpec& spec, const Fit& fit, const Contents& dict) {
  absl::flat_hash_map<std::string_view, const TensorSpec*> wanted;  // by the dict's name
  for (const TensorSpec& tensor : spec.tensors) {
    const auto source = fit.sources.find(tensor.name);
    if (source != fit.sources.end()) wanted.emplace(source->second, &tensor);
  }
  Contents fitted{.metadata = dict.metadata};
  absl::flat_hash_map<std::pair<const ByteSource*, DType>, SharedBytes> converted;
  for (const StoredTensor& stored : dict.tensors) {
    const auto found = wanted.extract(stored.name);
    if (found.empty()) continue;
    const DType dtype = found.mapped()->type.dtype;
    StoredTensor& tensor = fitted.tensors.emplace_back(Converted(stored, dtype));
    tensor.name = found.mapped()->name;
    tensor.data = converted.try_emplace({stored.data.get(), dtype}, tensor.data).first->second;
  }
  if (wanted.empty()) return fitted;
  return DataLoss("the checkpoint has no tensor ", Quote(wanted.begin()->first));
}

void AddTiedNames(const StateSpec& spec, Contents& fitted) {
  absl::flat_hash_map<std::string, size_t> places;
  for (size_t i = 0; i < fitted.tensors.size(); ++i) places.emplace(fitted.tensors[i].name, i);
  for (const TensorSpec& tensor : spec.tensors) {
    for (const std::string& other : tensor.same_as) {
      if (!places.contains(other) || !places.emplace(tensor.name, fitted.tensors.size()).second)
        continue;
      fitted.tensors.push_back(fitted.tensors[places[other]]);
      fitted.tensors.back().name = tensor.name;
    }
  }
}

absl::StatusOr<StateDict> ReadFitted(Contents fitted, const KindHierarchy* kinds) {
  for (StoredTensor& tensor : fitted.tensors) tensor.requires_grad = false;
  ABSL_ASSIGN_OR_RETURN(const NamedTensors tensors, ReadTensors(fitted, kinds));
  return StateDict(tensors.begin(), tensors.end());
}

bool IsNegativeVariance(const std::string& name, const at::Tensor& tensor) {
  return name.ends_with("running_var") && tensor.is_floating_point() && tensor.element_size() > 1 &&
         tensor.lt(0).any().item<bool>();
}

void NonFiniteTensors::Add(const NonFiniteTensors& more) {
  std::ranges::copy(more.with_nan, std::back_inserter(with_nan));
  std::ranges::copy(more.with_infinity, std::back_inserter(with_infinity));
  std::ranges::copy(more.negative_variances, std::back_inserter(negative_variances));
}

NonFiniteTensors FindNonFinite(const StateDict& weights) {
  NonFiniteTensors found;
  for (const auto& [name, tensor] : weights) {
    const Finiteness finiteness = ScanFiniteness(TypeOf(tensor)->dtype, BytesOf(tensor));
    if (finiteness == Finiteness::kHasNan) found.with_nan.push_back(name);
    if (finiteness == Finiteness::kHasInfinity) found.with_infinity.push_back(name);
    if (IsNegativeVariance(name, tensor)) found.negative_variances.push_back(name);
  }
  return found;
}

absl::Status CheckFinite(const NonFiniteTensors& found, const StateSpec& spec,
                         const std::vector<std::string>& infinite_before) {
  const auto refuse = [](std::string_view what, const std::vector<std::string>& names) {
    return InvalidArgument("the checkpoint has ", what, " in ", QuoteList(names),
                           "; if that is intended, give --allow-non-finite, or set "
                           "checkpoint.allow_non_finite in the model's config");
  };
  if (!found.with_nan.empty()) return refuse("NaN", found.with_nan);
  if (!found.negative_variances.empty())
    return refuse("a negative variance, which gives NaN,", found.negative_variances);
  absl::flat_hash_set<std::string_view> expected(infinite_before.begin(), infinite_before.end());
  for (const TensorSpec& tensor : spec.tensors) {
    if (tensor.has_infinity) expected.insert(tensor.name);
  }
  std::vector<std::string> unexpected = found.with_infinity;
  std::erase_if(unexpected, [&](const std::string& name) { return expected.contains(name); });
  return unexpected.empty() ? absl::OkStatus() : refuse("a new infinity", unexpected);
}

std::string DigestOfValues(const at::Tensor& tensor) { return Sha256Of(BytesOf(Dense(tensor))); }

absl::Status CheckFixedTensors(const Contents& fitted, const StateSpec& spec,
                               const std::vector<std::string>& unused) {
  absl::flat_hash_map<std::string_view, const ByteSource*> weights;
  for (const StoredTensor& tensor : fitted.tensors) weights[tensor.name] = tensor.data.get();
  const auto is_given = [&](const std::string& name) { return weights.contains(name); };
  const bool keeps_a_buffer = std::ranges::any_of(spec.tensors, [&](const TensorSpec& tensor) {
    return !tensor.is_parameter && ClassOf(tensor.type.dtype) == DTypeClass::kFloat &&
           !is_given(tensor.name) && std::ranges::none_of(tensor.filled_by, is_given);
  });
  std::vector<std::string> changed;
  for (const TensorSpec& tensor : spec.tensors) {
    if (tensor.fixed_digest.empty() || (!tensor.may_be_in_constants && !keeps_a_buffer) ||
        MatchesAny(unused, tensor.name))
      continue;
    if (!is_given(tensor.name)) continue;
    ABSL_ASSIGN_OR_RETURN(const std::string digest, Sha256Of(*weights[tensor.name]));
    if (digest != tensor.fixed_digest) changed.push_back(tensor.name);
  }
  if (changed.empty()) return absl::OkStatus();
  return InvalidArgument(
      "the checkpoint changes ", QuoteList(changed),
      ", which the module's code never reads or has a copy of; the code has constants or buffers "
      "that may have been "
      "worked out from the old values, so save the module again with the new weights, or if those "
      "tensors are unused, list them under checkpoint.optional in the model's config");
}

}  // namespace torchd
