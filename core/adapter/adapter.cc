#include "core/adapter/adapter.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/checkpoint/pairing.h"
#include "core/checkpoint/weights.h"

namespace torchd {
namespace {

struct Factors {
  const StoredTensor* down = nullptr;
  const StoredTensor* up = nullptr;
};

// An adapter's tensors, by their names in the base model.
struct SortedTensors {
  std::map<std::string, Factors> by_layer;
  std::vector<StoredTensor> whole;
};

absl::StatusOr<SortedTensors> SortTensors(const Contents& dict) {
  SortedTensors sorted;
  for (const StoredTensor& tensor : dict.tensors) {
    std::string_view name = absl::StripPrefix(tensor.name, "base_model.model.");
    if (absl::ConsumeSuffix(&name, ".lora_A.weight")) {
      sorted.by_layer[std::string(name)].down = &tensor;
    } else if (absl::ConsumeSuffix(&name, ".lora_B.weight")) {
      sorted.by_layer[std::string(name)].up = &tensor;
    } else if (absl::StrContains(name, ".lora_")) {
      return InvalidArgument(Quote(tensor.name),
                             " is not supported; expected the lora_A.weight and "
                             "lora_B.weight of linear layers, as save_pretrained() writes them");
    } else if (!absl::StrContains(name, ".original_module.") &&
               !absl::StrContains(name, ".modules_to_save.")) {
      // Those two are spare copies, which PEFT saves with `bias="all"`.
      sorted.whole.push_back(tensor);
      sorted.whole.back().name = absl::StrReplaceAll(name, {{".base_layer.", "."}});
    }
  }
  return sorted;
}

// Finds the module's name for each of the adapter's, by the rules for a partial checkpoint.
absl::StatusOr<std::map<std::string, const TensorSpec*>> FindTargets(const SortedTensors& sorted,
                                                                     const StateSpec& spec,
                                                                     const FitOptions& options) {
  std::set<std::string> names;
  for (const auto& [layer, factors] : sorted.by_layer) names.insert(layer + ".weight");
  for (const StoredTensor& tensor : sorted.whole) names.insert(tensor.name);
  std::vector<StoredTensor> entries;
  entries.reserve(names.size());
  for (const std::string& name : names) entries.push_back({.name = name});
  const Match match = BestMatch(spec, entries, {.rename = options.rename, .partial = true});

  std::map<std::string, const TensorSpec*> targets;
  for (const TensorSpec& tensor : spec.tensors) {
    const auto source = match.sources.find(tensor.name);
    if (source != match.sources.end()) targets[source->second->name] = &tensor;
  }
  std::erase_if(names, [&](const std::string& name) { return targets.contains(name); });
  if (names.empty()) return targets;
  return InvalidArgument("the adapter changes ", QuoteList(NamesOf(names)),
                         ", which the module does not have; it may be for another base model, or "
                         "for one with another head. If only the names differ, map them with "
                         "checkpoint.rename in the model's config");
}

absl::StatusOr<LowRankUpdate> UpdateOf(const std::string& layer, const Factors& factors,
                                       const TensorSpec& weight, const LoraConfig& config) {
  const auto refuse = [&](const auto&... problem) {
    return InvalidArgument("the adapter's layer ", Quote(layer), " ", problem...);
  };
  if (factors.down == nullptr || factors.up == nullptr)
    return refuse("has no ", factors.down == nullptr ? "lora_A" : "lora_B");
  if (weight.linear == LinearWeight::kNone || ClassOf(weight.type.dtype) != DTypeClass::kFloat)
    return refuse(
        "is not a plain linear layer, and only those are supported; merge the adapter first");
  if (!weight.filled_by.empty())
    return refuse("shares its weight with ", QuoteList(weight.filled_by),
                  ", which is not supported");

  if (weight.linear == LinearWeight::kAlsoUsedElsewhere)
    return refuse(
        "has a weight that the module also uses outside the layer, which is not supported");
  if (!config.Selects(layer)) {
    return refuse(
        "is left out by the config's target_modules, exclude_modules or layers_to_transform; "
        "remove its tensors, or select it");
  }

  const bool is_transposed = weight.linear == LinearWeight::kInputsByOutputs;
  const double rank = config.RankOf(layer);
  const auto has = [&](const StoredTensor& factor, size_t rank_dim, int64_t other) {
    const Shape& shape = factor.type.shape;
    return ClassOf(factor.type.dtype) == DTypeClass::kFloat && shape.size() == 2 && rank > 0 &&
           static_cast<double>(shape[rank_dim]) == rank && shape[1 - rank_dim] == other;
  };
  const int64_t outputs = weight.type.shape[is_transposed ? 1 : 0];
  const int64_t inputs = weight.type.shape[is_transposed ? 0 : 1];
  if (!has(*factors.down, 0, inputs) || !has(*factors.up, 1, outputs)) {
    return refuse("has lora_A ", Describe(factors.down->type), " and lora_B ",
                  Describe(factors.up->type), "; expected a rank of ", rank, ", ", inputs,
                  " inputs and ", outputs,
                  " outputs, as in the module itself. A layer that a checkpoint has resized takes "
                  "no adapter");
  }
  return LowRankUpdate{weight.name, is_transposed, *factors.down, *factors.up,
                       config.ScaleOf(layer)};
}

// Checks and converts the tensors that the adapter replaces, as a partial checkpoint's are.
absl::Status AddReplaced(std::vector<StoredTensor> whole,
                         const std::map<std::string, const TensorSpec*>& targets,
                         const StateSpec& spec, FitOptions options, Adapter& adapter) {
  std::vector<const TensorSpec*> specs;
  for (StoredTensor& tensor : whole)
    tensor.name = specs.emplace_back(targets.at(tensor.name))->name;
  for (const TensorSpec* tensor : specs) {
    // In PEFT, the other name would keep the base's values.
    for (const std::string& twin : tensor->filled_by) {
      if (std::ranges::count(whole, twin, &StoredTensor::name) == 0) {
        return InvalidArgument("the adapter replaces ", Quote(tensor->name), " and not ",
                               Quote(twin), ", which the module ties to it; that is not supported");
      }
    }
  }
  options.partial = true;
  ABSL_ASSIGN_OR_RETURN(const Fit fit, PlanFit(spec, whole, options));
  ABSL_ASSIGN_OR_RETURN(Contents fitted, Fitted(spec, fit, {.tensors = std::move(whole)}));
  adapter.replaced = std::move(fitted.tensors);
  adapter.notes = fit.notes;
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Adapter> FitAdapter(const LoraConfig& config, const Contents& dict,
                                   const StateSpec& spec, const FitOptions& options) {
  if (spec.is_compiled || !spec.fixed_reason.empty()) {
    return FailedPrecondition("the module cannot take an adapter: ",
                              spec.is_compiled ? "it is a compiled package" : spec.fixed_reason,
                              "; export the result of peft's merge_and_unload() instead");
  }
  ABSL_ASSIGN_OR_RETURN(SortedTensors sorted, SortTensors(dict));
  if (sorted.by_layer.empty()) return InvalidArgument("it has no lora_A and lora_B tensors");
  ABSL_ASSIGN_OR_RETURN(const auto targets, FindTargets(sorted, spec, options));

  Adapter adapter;
  for (const auto& [layer, factors] : sorted.by_layer) {
    ABSL_ASSIGN_OR_RETURN(adapter.updates.emplace_back(),
                          UpdateOf(layer, factors, *targets.at(layer + ".weight"), config));
  }
  if (!sorted.whole.empty()) {
    ABSL_RETURN_IF_ERROR(AddReplaced(std::move(sorted.whole), targets, spec, options, adapter));
  }
  return adapter;
}

absl::Status CheckFinite(const Adapter& adapter) {
  Contents all{.tensors = adapter.replaced};
  for (const LowRankUpdate& update : adapter.updates)
    all.tensors.insert(all.tensors.end(), {update.down, update.up});
  ABSL_ASSIGN_OR_RETURN(const StateDict tensors, ReadFitted(std::move(all), nullptr));
  return CheckFinite(FindNonFinite(tensors), StateSpec(), {});
}

}  // namespace torchd
