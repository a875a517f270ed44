#include "core/checkpoint/partial.h"

#include <algorithm>
#include <map>
#include <vector>

#include "core/base/text.h"
#include "core/format/r_layout.h"

namespace torchd {
namespace {

// Maps the checkpoint's names to the module's.
std::map<std::string, std::string> ModuleNames(const Fit& fit) {
  std::map<std::string, std::string> names;
  for (const auto& [name, source] : fit.sources) names.emplace(source, name);
  return names;
}

}  // namespace

FittedDict Merge(const StateSpec& spec, const FittedDict& base, const FittedDict& update) {
  std::map<std::string, const TensorSpec*> specs;
  for (const TensorSpec& tensor : spec.tensors) specs.emplace(tensor.name, &tensor);
  std::map<std::string, const StoredTensor*> updated;  // by the module's name
  const std::map<std::string, std::string> update_names = ModuleNames(update.fit);
  for (const StoredTensor& tensor : update.dict.tensors) {
    if (update_names.contains(tensor.name)) updated.emplace(update_names.at(tensor.name), &tensor);
  }
  const auto is_updated = [&](const std::string& name) { return updated.contains(name); };

  FittedDict merged{.dict = {.metadata = update.dict.metadata}, .fit = {.notes = update.fit.notes}};
  merged.dict.metadata.erase(kRKey);  // it describes the update's file alone
  merged.dict.metadata.insert(base.dict.metadata.begin(), base.dict.metadata.end());
  const auto add = [&](const std::string& name, const StoredTensor& tensor) -> StoredTensor& {
    merged.fit.sources.emplace(name, name);
    merged.dict.tensors.emplace_back(tensor).name = name;
    return merged.dict.tensors.back();
  };
  const std::map<std::string, std::string> base_names = ModuleNames(base.fit);
  for (const StoredTensor& old : base.dict.tensors) {
    const auto name = base_names.find(old.name);
    if (name == base_names.end() || !specs.contains(name->second)) {
      if (!specs.contains(old.name)) merged.dict.tensors.push_back(old);
      continue;
    }
    const TensorSpec& tensor = *specs[name->second];
    const auto twin = std::ranges::find_if(tensor.same_as, is_updated);
    if (is_updated(tensor.name) || twin != tensor.same_as.end()) {
      StoredTensor& now = add(tensor.name, *updated[is_updated(tensor.name) ? tensor.name : *twin]);
      now.requires_grad |= old.requires_grad;
      if (now.kind.empty()) now.kind = old.kind;
    } else if (std::ranges::none_of(tensor.filled_by, is_updated)) {
      add(tensor.name, old);
    }
  }
  for (const auto& [name, tensor] : updated) {
    if (!merged.fit.sources.contains(name)) add(name, *tensor);
  }
  return merged;
}

absl::StatusOr<Contents> Subset(Contents dict, std::span<const std::string> patterns) {
  const std::vector<std::string> names = NamesOf(dict.tensors, &StoredTensor::name);
  for (const std::string& pattern : patterns) {
    const auto matches = [&](const std::string& name) { return MatchesPattern(pattern, name); };
    if (std::ranges::any_of(names, matches)) continue;
    return NotFound("there is no tensor ", Quote(pattern), DidYouMean(pattern, names),
                    "; the tensors are: ", QuoteList(names));
  }
  const auto is_left_out = [&](const StoredTensor& tensor) {
    return tensor.name != kRObject && !MatchesAny(patterns, tensor.name);
  };
  // R could not rebuild its object without all the tensors.
  if (std::erase_if(dict.tensors, is_left_out) > 0)
    std::erase_if(dict.tensors, [](const StoredTensor& tensor) { return tensor.name == kRObject; });
  return dict;
}

}  // namespace torchd
