#include "core/base/text.h"
#include "core/format/assets.h"
#include "core/processing/tasks/tasks.h"

namespace torchd {
namespace {

// `names` is a list, or a map whose keys are the classes' numbers. TorchServe's ImageNet file gives
// each class a list, of which the last member is the name.
std::vector<std::string> LabelsFrom(const nlohmann::json& names, int64_t count) {
  if (std::cmp_not_equal(names.size(), count))
    Reject("it names ", names.size(), " classes, and the module has ", count);
  std::vector<std::string> labels;
  for (int64_t i = 0; i < count; ++i) {
    const nlohmann::json& entry = names.is_array() ? names[i] : JsonAt(names, absl::StrCat(i));
    const nlohmann::json& name = entry.is_array() && !entry.empty() ? entry.back() : entry;
    if (!name.is_string() && !name.is_number()) Reject("it has no name for class ", i);
    labels.push_back(name.is_string() ? name.get<std::string>() : name.dump());
  }
  return labels;
}

}  // namespace

std::vector<std::string> LabelsIn(const Assets& assets, int64_t count) {
  const nlohmann::json config = assets.Json("config.json");
  const nlohmann::json names = JsonOr(config, "id2label", JsonAt(config, "label_names"));
  if (!names.empty() && JsonAt(names, "0") != "LABEL_0")
    return Within("config.json", [&] { return LabelsFrom(names, count); });
  if (assets.Find(kLabelsFile) != nullptr) {
    const nlohmann::json file = assets.Json(kLabelsFile);
    return Within(kLabelsFile, [&] { return LabelsFrom(file, count); });
  }
  std::vector<std::string> labels(count);
  for (int64_t i = 0; i < count; ++i)
    labels[i] = JsonOr(names, absl::StrCat(i), absl::StrCat("LABEL_", i));
  return labels;
}

}  // namespace torchd
