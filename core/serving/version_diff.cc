#include "core/serving/version_diff.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/status/status_macros.h"

#include "core/checkpoint/weights.h"
#include "core/config/config_json.h"

namespace torchd {
namespace {

// With the module's own values for the buffers that the checkpoint lacks, where those are known.
absl::StatusOr<Contents> WeightsInUse(const Model& model, const Draft& draft) {
  const std::shared_ptr<const ModelStatus> status = model.status();
  VersionLoader& loader = model.loader();
  ABSL_ASSIGN_OR_RETURN(const StoredWeights stored,
                        loader.OpenWeights(model.name(), draft, status->ModuleOf(draft.record)));
  ABSL_ASSIGN_OR_RETURN(Contents weights, Fitted(stored.spec, stored.fit, stored.dict));
  AddTiedNames(stored.spec, weights);
  if (weights.tensors.size() == stored.spec.tensors.size() || stored.spec.needs_checkpoint)
    return weights;

  std::set<std::string> given;
  for (const StoredTensor& tensor : weights.tensors) given.insert(tensor.name);
  ABSL_ASSIGN_OR_RETURN(LoadedModule loaded, loader.Reload(model.name(), draft));
  for (const TensorSpec& tensor : stored.spec.tensors) {
    if (given.contains(tensor.name) || !tensor.filled_by.empty())
      loaded.own_weights.erase(tensor.name);
  }
  ABSL_ASSIGN_OR_RETURN(const Contents own, ContentsOf(loaded.own_weights));
  weights.tensors.insert(weights.tensors.end(), own.tensors.begin(), own.tensors.end());
  return weights;
}

absl::StatusOr<WeightsDiff> DiffWeightsOf(const Model& model, const Draft& before,
                                          const Draft& after) {
  ABSL_ASSIGN_OR_RETURN(const Contents from, WeightsInUse(model, before));
  ABSL_ASSIGN_OR_RETURN(const Contents to, WeightsInUse(model, after));
  return DiffWeights(from, to);
}

}  // namespace

absl::StatusOr<VersionDiff> DiffDrafts(const Model& model, const Draft& before,
                                       const Draft& after) {
  ABSL_ASSIGN_OR_RETURN(const ModelConfig old_config,
                        model.loader().OpenConfig(model.name(), before));
  ABSL_ASSIGN_OR_RETURN(const ModelConfig new_config,
                        model.loader().OpenConfig(model.name(), after));
  VersionDiff diff{.before = before.record.number,
                   .after = after.record.number,
                   .module_changed = before.record.module.sha256 != after.record.module.sha256,
                   .config = DiffTexts(Settings(old_config), Settings(new_config)),
                   .metadata = DiffTexts(before.record.metadata, after.record.metadata)};
  absl::StatusOr<WeightsDiff> weights = DiffWeightsOf(model, before, after);
  if (absl::IsFailedPrecondition(weights.status())) {
    diff.weights_problem = weights.status().message();
  } else {
    ABSL_ASSIGN_OR_RETURN(diff.weights, std::move(weights));
  }
  return diff;
}

absl::StatusOr<VersionDiff> DiffVersions(const Model& model, int64_t before, int64_t after) {
  Pins::Pin first_pin;
  Pins::Pin second_pin;
  Draft first;
  Draft second;
  ABSL_ASSIGN_OR_RETURN(first.record, model.Record(before, &first_pin));
  ABSL_ASSIGN_OR_RETURN(second.record, model.Record(after, &second_pin));
  absl::StatusOr<VersionDiff> diff = DiffDrafts(model, first, second);
  ABSL_RETURN_IF_ERROR(model.ForModel(diff.status()));
  return diff;
}

}  // namespace torchd
