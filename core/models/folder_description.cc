#include "core/models/folder_description.h"

#include <algorithm>
#include <filesystem>
#include <vector>

#include "absl/strings/str_cat.h"

#include "core/base/json.h"
#include "core/base/text.h"
#include "core/models/catalog.h"
#include "core/models/sentence_steps.h"
#include "core/models/transformer/families.h"
#include "core/tensor/errors.h"

namespace torchd {
namespace {

using Json = nlohmann::json;

// Returns an empty value of `type` if the file is absent or empty.
absl::StatusOr<Json> ParseFile(const DescribingFiles& files, const std::string& name,
                               Json::value_t type = Json::value_t::object) {
  const auto file = files.find(name);
  if (file == files.end() || (file->second.empty() && name.ends_with("/config.json")))
    return Json(type);
  absl::StatusOr<Json> json = ParsePythonJson(file->second);
  ABSL_RETURN_IF_ERROR(Annotate(json.status(), Printable(name)));
  if (json->type() == type) return json;
  return InvalidArgument(Printable(name), ": it must hold a JSON ", Json(type).type_name());
}

// Null if the path leads nowhere.
Json At(const Json& json, std::initializer_list<const char*> path) {
  const Json* place = &json;
  for (const char* key : path) {
    if (!place->contains(key)) return {};
    place = &(*place)[key];
  }
  return *place;
}

void AddUnsupportedInConfig(const Json& config, std::vector<std::string>& unsupported) {
  for (const char* key : {"per_layer_config", "configuration_files"}) {
    if (!At(config, {key}).empty()) unsupported.push_back(absl::StrCat(key, " in config.json"));
  }
  for (const Json& offset :
       {At(config, {"label_offset"}), At(config, {"pretrained_cfg", "label_offset"})}) {
    if (!offset.is_null() && offset != 0) unsupported.emplace_back("label_offset in config.json");
  }
  // transformers' Auto classes go by model_type, whatever `architectures` says.
  if (const Json type = At(config, {"model_type"});
      type.is_string() && !IsBuiltInModelType(type.get<std::string>())) {
    const absl::StatusOr<bool> is_misnamed = CatchErrors([&]() -> absl::StatusOr<bool> {
      ABSL_ASSIGN_OR_RETURN(const Options options, Options::Parse(config.dump()));
      return FindTransformerClass(options).has_value();
    });
    if (is_misnamed.value_or(false))
      unsupported.push_back("the model_type " + Quote(type.get<std::string>()));
  }
  // timm saves global_pool at the top level, but reads it only from model_args.
  if (const Json pool = At(config, {"global_pool"});
      !pool.is_null() && pool != "avg" && At(config, {"model_args", "global_pool"}).is_null())
    unsupported.emplace_back("a global_pool that timm ignores, as it is not under model_args");
}

// Checks the encoder's settings. The file's other keys concern tokenizing; see core/processing.
void AddUnsupportedInEncoder(const std::string& file, const Json& settings,
                             std::vector<std::string>& unsupported) {
  const auto add = [&](std::string_view key) {
    unsupported.push_back(absl::StrCat(Printable(key), " in ", file));
  };
  const std::vector<std::string> harmless = {"*attn_implementation", "*dtype", "*dropout*",
                                             "add_pooling_layer", "trust_remote_code"};
  for (const char* group : {"model_args", "model_kwargs", "config_args", "config_kwargs"}) {
    const Json overrides = At(settings, {group});
    for (const auto& [key, value] : overrides.items()) {
      if (!MatchesAny(harmless, key)) add(absl::StrCat(group, ".", key));
    }
  }
  const auto expect = [&](std::initializer_list<const char*> path, const char* usual) {
    if (const Json value = At(settings, path); !value.is_null() && value != usual)
      add(*std::rbegin(path));
  };
  expect({"transformer_task"}, "feature-extraction");
  expect({"module_output_name"}, "token_embeddings");
  expect({"modality_config", "text", "method"}, "forward");
  expect({"modality_config", "text", "method_output_name"}, "last_hidden_state");
}

absl::Status MergeSentenceFiles(const DescribingFiles& files, const std::string& encoder_folder,
                                Json& config, std::vector<std::string>& unsupported) {
  ABSL_ASSIGN_OR_RETURN(Json steps, ParseFile(files, "modules.json", Json::value_t::array));
  bool pools = false;
  for (Json& step : steps) {
    if (!At(step, {"path"}).is_string())
      return InvalidArgument(R"(modules.json: each entry needs a "path")");
    const std::filesystem::path folder = step["path"].get<std::string>();
    if (folder.is_absolute() || std::ranges::count(folder, "..") > 0) {
      return InvalidArgument("modules.json: ", Quote(folder.native()),
                             " is outside the model's folder");
    }
    const std::string type = At(step, {"type"}).dump();
    pools |= type.ends_with(".Pooling\"");
    if (folder.empty()) continue;
    const std::string name = folder / "config.json";
    if (type.ends_with(".Transformer\"")) continue;
    if (files.contains(name) && !files.at(name).empty()) {
      ABSL_ASSIGN_OR_RETURN(step["config"], ParseFile(files, name));
    } else if (type.ends_with(".Pooling\"")) {
      return InvalidArgument("modules.json needs ", Quote(name), ", which is missing or empty");
    }
  }
  config[kSentenceModulesKey] = std::move(steps);
  if (!pools) return absl::OkStatus();
  for (const std::string name : kDescribingFiles) {
    if (!name.starts_with("sentence_")) continue;
    ABSL_ASSIGN_OR_RETURN(const Json encoder, ParseFile(files, encoder_folder + name));
    AddUnsupportedInEncoder(name, encoder, unsupported);
  }
  ABSL_ASSIGN_OR_RETURN(const Json model, ParseFile(files, "config_sentence_transformers.json"));
  if (const Json width = At(model, {"truncate_dim"}); !width.is_null())
    config[kSentenceWidthKey] = width;
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::string> DescriptionOf(const DescribingFiles& files) {
  const bool has_steps = files.contains("modules.json");
  // sentence-transformers saves an adapter with the model's steps, and without its config.json.
  const std::string encoder = has_steps ? SentenceFoldersIn(files.at("modules.json")).encoder : "";
  const bool has_config = files.contains(encoder + "config.json");
  if (!has_config && !(has_steps && files.contains(kAdapterConfig))) return "";
  absl::StatusOr<Json> config =
      has_config ? ParseFile(files, encoder + "config.json") : Json::object();
  // An invalid config.json is reported later, and only if it is needed.
  if (!config.ok() && !has_steps) return files.at("config.json");
  ABSL_RETURN_IF_ERROR(config.status());
  std::vector<std::string> unsupported;
  AddUnsupportedInConfig(*config, unsupported);
  if (has_steps) {
    ABSL_RETURN_IF_ERROR(MergeSentenceFiles(files, encoder, *config, unsupported));
  }
  if (!unsupported.empty()) (*config)[kUnsupportedKey] = unsupported;
  return has_steps || !unsupported.empty() ? config->dump(2) + "\n" : files.at("config.json");
}

}  // namespace torchd
