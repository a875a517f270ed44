#include "core/serving/version_diff.h"

#include <set>
#include <utility>

#include "absl/strings/str_replace.h"

#include "core/base/json.h"
#include "core/checkpoint/weights.h"
#include "core/config/config_json.h"

namespace torchd {
namespace {

// A larger file, such as a vocabulary, is compared as a whole.
constexpr uint64_t kMaxAssetToRead = uint64_t{16} << 10U;

// Each small JSON file's values, by "NAME: KEY", and the other files' digests.
absl::StatusOr<std::map<std::string, std::string>> AssetsAsText(const VersionFiles& files,
                                                                const Draft& draft) {
  std::map<std::string, std::string> texts;
  for (const StoredFile& file : draft.record.assets) {
    nlohmann::json json;
    if (file.size <= kMaxAssetToRead && file.name.ends_with(".json")) {
      ABSL_ASSIGN_OR_RETURN(const SharedBytes bytes, files.Open(draft, file));
      json = ParsePythonJson(ReadAll(*bytes).value_or("")).value_or(nlohmann::json());
    }
    if (!json.is_structured() || json.empty()) {
      texts[file.name] = file.id().substr(0, 12);
      continue;
    }
    for (const nlohmann::json flat = json.flatten(); const auto& [path, value] : flat.items()) {
      const std::string key = absl::StrReplaceAll(path.substr(1), {{"/", "."}});
      texts[absl::StrCat(file.name, ": ", key)] =
          value.is_string() ? value.get<std::string>() : value.dump();
    }
  }
  return texts;
}

// For a buffer that the checkpoint lacks, gives the module's own value if that is known.
absl::StatusOr<Contents> WeightsInUse(const VersionFiles& files, const ModelStatus& serving,
                                      const Draft& draft) {
  ABSL_ASSIGN_OR_RETURN(const StoredWeights stored,
                        files.OpenWeights(draft, serving.ModuleOf(draft.record)));
  ABSL_ASSIGN_OR_RETURN(Contents weights, files.Merged(draft, stored));
  AddTiedNames(stored.spec, weights);
  if (weights.tensors.size() == stored.spec.tensors.size() || stored.spec.needs_checkpoint)
    return weights;

  std::set<std::string> given;
  for (const StoredTensor& tensor : weights.tensors) given.insert(tensor.name);
  ABSL_ASSIGN_OR_RETURN(LoadedModule loaded, files.OpenModuleToRead(draft));
  for (const TensorSpec& tensor : stored.spec.tensors) {
    if (given.contains(tensor.name) || !tensor.filled_by.empty())
      loaded.own_weights.erase(tensor.name);
  }
  ABSL_ASSIGN_OR_RETURN(const Contents own, ContentsOf(loaded.own_weights));
  weights.tensors.insert(weights.tensors.end(), own.tensors.begin(), own.tensors.end());
  return weights;
}

}  // namespace

absl::StatusOr<VersionDiff> DiffDrafts(const VersionFiles& files, const ModelStatus& serving,
                                       const Draft& before, const Draft& after) {
  ABSL_ASSIGN_OR_RETURN(const ModelConfig old_config, files.OpenConfig(before));
  ABSL_ASSIGN_OR_RETURN(const ModelConfig new_config, files.OpenConfig(after));
  VersionDiff diff{.before = before.record.number,
                   .after = after.record.number,
                   .module_changed = before.record.module.sha256 != after.record.module.sha256,
                   .config = DiffTexts(Settings(old_config), Settings(new_config)),
                   .metadata = DiffTexts(before.record.metadata, after.record.metadata)};
  ABSL_ASSIGN_OR_RETURN(const auto old_assets, AssetsAsText(files, before));
  ABSL_ASSIGN_OR_RETURN(const auto new_assets, AssetsAsText(files, after));
  diff.assets = DiffTexts(old_assets, new_assets);
  absl::StatusOr<WeightsDiff> weights = [&]() -> absl::StatusOr<WeightsDiff> {
    ABSL_ASSIGN_OR_RETURN(const Contents from, WeightsInUse(files, serving, before));
    ABSL_ASSIGN_OR_RETURN(const Contents to, WeightsInUse(files, serving, after));
    return DiffWeights(from, to);
  }();
  if (absl::IsFailedPrecondition(weights.status())) {
    diff.weights_problem = weights.status().message();
  } else {
    ABSL_ASSIGN_OR_RETURN(diff.weights, std::move(weights));
  }
  return diff;
}

}  // namespace torchd
