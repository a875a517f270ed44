#include "core/format/assets.h"

#include <algorithm>
#include <set>

namespace torchd {

std::string_view AssetGroupOf(std::string_view name) {
  const std::string_view last = name.substr(name.rfind('/') + 1);
  if (std::ranges::count(kTokenizerFiles, last) > 0) return "tokenizer";
  if (std::ranges::count(kImageFiles, last) > 0) return "image";
  if (last == kLabelsFile) return "labels";
  if (name == "config.json") return "config";
  return std::ranges::count(kDescribingFiles, last) > 0 && last != kAdapterConfig ? "sentence" : "";
}

std::vector<std::string> AssetNames(const DescribingFiles& describing,
                                    absl::FunctionRef<bool(const std::string& name)> has) {
  std::set<std::string> names;
  for (const auto& [name, text] : describing) {
    if (!AssetGroupOf(name).empty()) names.insert(std::filesystem::path(name).lexically_normal());
  }
  const auto modules = describing.find("modules.json");
  const std::string encoder =
      modules != describing.end() ? SentenceFoldersIn(modules->second).encoder : "";
  const auto add = [&](const char* name) {
    for (const std::string& path : std::set<std::string>{name, encoder + name}) {
      if (has(path)) names.insert(path);
    }
  };
  std::ranges::for_each(kTokenizerFiles, add);
  std::ranges::for_each(kImageFiles, add);
  add(kLabelsFile);
  return {names.begin(), names.end()};
}

}  // namespace torchd
