#include "core/checkpoint/weights.h"

#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

#include "core/checkpoint/annotations.h"
#include "core/format/floats.h"
#include "core/format/text.h"
#include "core/tensor/convert.h"
#include "core/tensor/errors.h"
#include "core/tensor/scope.h"

namespace torchd {

absl::StatusOr<StateDict> ReadFitted(const StateSpec& spec, const Fit& fit, const ByteSource& file,
                                     const SafetensorsHeader& header, const KindHierarchy& kinds) {
  const NoScope no_scope;
  ABSL_ASSIGN_OR_RETURN(Annotations annotations, ReadAnnotations(header.metadata));
  absl::flat_hash_map<std::string_view, const SafetensorsEntry*> entries;
  for (const SafetensorsEntry& entry : header.entries) entries.emplace(entry.name, &entry);
  return CatchErrors([&]() -> absl::StatusOr<StateDict> {
    StateDict weights;
    for (const TensorSpec& wanted : spec.tensors) {
      const auto source = fit.sources.find(wanted.name);
      if (source == fit.sources.end()) continue;
      const auto entry = entries.find(source->second);
      if (entry == entries.end()) {
        return absl::DataLossError(
            absl::StrCat("the checkpoint has no tensor ", Quote(source->second)));
      }
      ABSL_ASSIGN_OR_RETURN(const at::Tensor tensor, ReadTensor(file, *entry->second));
      const absl::StatusOr<Kind> kind = kinds.Find(annotations.kinds[source->second]);
      ABSL_RETURN_IF_ERROR(Annotate(kind.status(), absl::StrCat("tensor ", Quote(source->second))));
      SetKind(weights[wanted.name] = tensor.to(ToScalarType(wanted.type.dtype)), *kind);
    }
    return weights;
  });
}

NonFiniteTensors FindNonFinite(const StateDict& weights) {
  NonFiniteTensors found;
  for (const auto& [name, tensor] : weights) {
    const Finiteness finiteness = ScanFiniteness(TypeOf(tensor)->dtype, BytesOf(tensor));
    if (finiteness == Finiteness::kHasNan) found.with_nan.push_back(name);
    if (finiteness == Finiteness::kHasInfinity) found.with_infinity.push_back(name);
  }
  return found;
}

absl::Status CheckFinite(const NonFiniteTensors& found, const StateSpec& spec,
                         const std::vector<std::string>& infinite_before) {
  const auto refuse = [](std::string_view what, const std::vector<std::string>& names) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the checkpoint has ", what, " in ", QuoteList(names),
        "; if that is intended, set checkpoint.allow_non_finite in the model's config"));
  };
  if (!found.with_nan.empty()) return refuse("NaN", found.with_nan);
  absl::flat_hash_set<std::string_view> expected(infinite_before.begin(), infinite_before.end());
  for (const TensorSpec& tensor : spec.tensors) {
    if (tensor.has_infinity) expected.insert(tensor.name);
  }
  std::vector<std::string> unexpected = found.with_infinity;
  std::erase_if(unexpected, [&](const std::string& name) { return expected.contains(name); });
  return unexpected.empty() ? absl::OkStatus() : refuse("a new infinity", unexpected);
}

}  // namespace torchd
