#include "server/repository/sentence_modules.h"

#include <algorithm>
#include <filesystem>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

#include "core/format/json.h"
#include "core/format/text.h"
#include "core/module/eager/sentence_pooling.h"

namespace torchd {

absl::StatusOr<std::string> MergeSentenceModules(
    absl::FunctionRef<absl::StatusOr<std::string>(const std::string&)> read) {
  using Json = nlohmann::json;
  const auto parse = [](const std::string& name, const std::string& text,
                        Json::value_t type) -> absl::StatusOr<Json> {
    absl::StatusOr<Json> json = ParseJson(text);
    ABSL_RETURN_IF_ERROR(Annotate(json.status(), Printable(name)));
    if (json->type() == type) return json;
    return absl::InvalidArgumentError(
        absl::StrCat(Printable(name), ": it must hold a JSON ", Json(type).type_name()));
  };
  ABSL_ASSIGN_OR_RETURN(std::string text, read("config.json"));
  ABSL_ASSIGN_OR_RETURN(Json config, parse("config.json", text, Json::value_t::object));
  ABSL_ASSIGN_OR_RETURN(text, read("modules.json"));
  ABSL_ASSIGN_OR_RETURN(Json modules, parse("modules.json", text, Json::value_t::array));
  for (Json& module : modules) {
    if (!module.contains("path") || !module["path"].is_string())
      return absl::InvalidArgumentError(R"(modules.json: each entry needs a "path")");
    const std::filesystem::path folder = module["path"].get<std::string>();
    if (folder.is_absolute() || std::ranges::count(folder, "..") > 0) {
      return absl::InvalidArgumentError(
          absl::StrCat("modules.json: ", Quote(folder.native()), " is outside the model's folder"));
    }
    if (folder.empty()) continue;
    const std::string name = folder / "config.json";
    ABSL_ASSIGN_OR_RETURN(text, read(name));
    if (!text.empty()) {
      ABSL_ASSIGN_OR_RETURN(module["config"], parse(name, text, Json::value_t::object));
    } else if (module.value("type", Json()).dump().ends_with(".Pooling\"")) {
      return absl::InvalidArgumentError(
          absl::StrCat("modules.json needs ", Quote(name), ", which is missing or empty"));
    }
  }
  config[kSentenceModulesKey] = std::move(modules);
  return config.dump(2) + "\n";
}

}  // namespace torchd
