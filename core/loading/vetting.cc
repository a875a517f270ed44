#include "core/loading/vetting.h"

#include <algorithm>
#include <utility>

#include "core/adapter/merge.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/tensor/errors.h"

namespace torchd {
namespace {

absl::Status RefuseHazard(const Hazard& hazard, std::string_view key) {
  return InvalidArgument(hazard.reason, "; to serve it as it is, set `", key,
                         ": true` in the model's config");
}

// Masks hold infinities on purpose, so only a new infinity means that training has diverged.
bool WasFinite(const Version& before, const std::string& name) {
  const std::vector<TensorSpec>& tensors = before.module->state_spec().tensors;
  const auto found = std::ranges::find(tensors, name, &TensorSpec::name);
  return found != tensors.end() && !found->has_infinity &&
         std::ranges::count(before.record.infinite_tensors, name) == 0;
}

}  // namespace

absl::Status VetModule(const Version& version, const FitOptions& asked, const Version* before) {
  const ModelConfig& config = *version.config;
  for (const Hazard& hazard : version.module->hazards()) {
    if (hazard.kind == Hazard::Kind::kTrainMode && !config.allow_train_mode)
      return RefuseHazard(hazard, "allow_train_mode");
    if (hazard.kind == Hazard::Kind::kUncheckedInputs && !config.allow_unchecked_inputs)
      return RefuseHazard(hazard, "allow_unchecked_inputs");
  }
  if (!version.record.checkpoint.empty() || config.checkpoint.allow_non_finite ||
      asked.allow_non_finite)
    return absl::OkStatus();
  std::vector<std::string> diverged;
  if (version.module->state_spec().has_nan_in_code) diverged.emplace_back("a constant");
  for (const TensorSpec& tensor : version.module->state_spec().tensors) {
    if (tensor.has_diverged ||
        (tensor.has_infinity && before != nullptr && WasFinite(*before, tensor.name)))
      diverged.push_back(tensor.name);
  }
  if (diverged.empty()) return absl::OkStatus();
  return InvalidArgument(
      "the module's own weights have NaN, a negative variance or a new infinity in ",
      QuoteList(diverged),
      "; if that is intended, set checkpoint.allow_non_finite in the model's config");
}

absl::Status VetWeights(const StoredWeights& stored, NonFiniteTensors found,
                        const FitOptions& options, VersionRecord& record) {
  for (auto* names : {&found.with_nan, &found.with_infinity, &found.negative_variances})
    std::ranges::sort(*names);
  // At this point the record still lists the infinite tensors of the version that it is based on.
  const absl::Status finite = CheckFinite(found, stored.spec, record.infinite_tensors);
  if (!options.allow_non_finite) {
    ABSL_RETURN_IF_ERROR(finite);
  }
  record.fit = stored.fit;
  if (!finite.ok()) {
    std::vector<std::string> names = found.with_nan;
    names.insert(names.end(), found.with_infinity.begin(), found.with_infinity.end());
    names.insert(names.end(), found.negative_variances.begin(), found.negative_variances.end());
    record.fit.notes.push_back("allowed NaN or infinities in: " + QuoteList(names));
  }
  record.infinite_tensors = std::move(found.with_infinity);
  record.metadata = stored.dict.metadata;
  record.kinds.clear();
  std::map<std::string_view, std::string> kinds;
  for (const StoredTensor& tensor : stored.dict.tensors) {
    if (!tensor.kind.empty()) kinds[tensor.name] = tensor.kind;
  }
  for (const auto& [name, source] : stored.fit.sources) {
    if (kinds.contains(source)) record.kinds[name] = kinds[source];
  }
  return absl::OkStatus();
}

absl::Status VetAdapterBase(const Draft& draft, std::span<const LowRankUpdate> updates,
                            const Contents& fitted, const FitOptions& options) {
  if (draft.merge_check == MergeCheck::kNone || options.adapter_is_unmerged)
    return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const Merged merged,
                        CatchErrors([&] { return AreMergedIn(updates, fitted); }));
  if (merged == Merged::kNo ||
      (merged == Merged::kUnknown && draft.merge_check == MergeCheck::kRefuseIfMerged))
    return absl::OkStatus();
  const VersionRecord& record = draft.record;
  return InvalidArgument(
      Quote(record.checkpoint.empty() ? record.module.name : record.checkpoint[0].name),
      merged == Merged::kYes ? " appears to have the adapter merged in"
                             : " may have the adapter merged in; torchd cannot tell",
      ". If it has, remove the adapter, which would apply twice. If it has not, set "
      "checkpoint.adapter_is_unmerged in the model's config");
}

}  // namespace torchd
