#include "core/models/descriptions.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

#include "core/base/json.h"
#include "core/base/text.h"
#include "core/format/model_layout.h"
#include "core/format/nested.h"
#include "core/models/catalog.h"
#include "core/models/sentence_steps.h"
#include "core/tensor/errors.h"

namespace torchd {
namespace {

using Json = nlohmann::json;
using SettingTexts = std::map<std::string, std::string>;

constexpr size_t kMaxSettings = 512;

// Keys that cannot affect answers: they concern training, generation or the files. Table sizes and
// ties are checked when the checkpoint is fitted.
// clang-format off
constexpr auto kHarmless = std::to_array<const char*>({
    "_*", "*drop*", "*dtype", "*init*", "*label*", "*loss*", "*_version", "architectures",
    "attn_implementation", "auto_map", "bos_token_id", "chunk_size_feed_forward", "do_sample",
    "early_stopping", "finetuning_task", "forced_*", "gradient_checkpointing",
    "is_encoder_decoder", "length_penalty", "mask_*", "max_length", "min_length",
    "no_repeat_ngram_size", "num_beams", "output_attentions",
    "output_hidden_states", "pretrained_cfg", "problem_type", "return_dict",
    "sentence_transformers_*", "task_specific_params", "tie_word_embeddings", "tokenizer_class",
    "top_p", "torchscript", "transformers_weights", "use_cache", "vocab_size"});

// Token ids affect answers in many families: CLIP pools at the end token, and RoBERTa counts
// positions from the padding token. These families read no token id, or only the padding token's.
constexpr auto kReadNoTokenId = std::to_array<const char*>({
    "albert", "bert", "deberta", "deberta-v2", "distilbert", "electra"});
constexpr auto kReadOnlyPadding = std::to_array<const char*>({
    "camembert", "gemma", "gemma2", "gpt2", "llama", "mistral", "modernbert", "mpnet", "phi3",
    "qwen2", "qwen3", "roberta", "xlm-roberta"});
// clang-format on

bool IsHarmless(const std::string& key, const Json& config) {
  const auto matches = [&](const char* pattern) { return MatchesPattern(pattern, key); };
  if (std::ranges::any_of(kHarmless, matches)) return true;
  if (!key.ends_with("_token_id")) return false;
  const auto is_family = [&](const char* type) {
    return config.value("model_type", Json()) == type;
  };
  return config[key].is_null() || std::ranges::any_of(kReadNoTokenId, is_family) ||
         (key != "pad_token_id" && std::ranges::any_of(kReadOnlyPadding, is_family));
}

// For these keys, absent means off. Any other key that only one config has may just be a default.
bool IsOffUnlessSet(const std::string& key) {
  return MatchesAny(
      std::vector<std::string>{"add_cross_attention", "is_decoder", "model_args.*",
                               "quantization_config.*", "rope_scaling.*", kUnsupportedKey},
      key);
}

void AddSettingsUnder(const std::string& path, const Json& object, SettingTexts& settings) {
  for (const auto& [key, value] : object.items()) {
    if (IsHarmless(key, object) || settings.size() >= kMaxSettings) continue;
    if (value.is_object()) {
      AddSettingsUnder(PathTo(path, key), value, settings);
    } else {
      const std::string text = value.is_string()   ? value.get<std::string>()
                               : value.is_number() ? absl::StrCat(value.get<double>())
                                                   : value.dump();
      settings[PathTo(path, key)] = text.substr(0, 200);
    }
  }
}

// May throw.
void AddSentenceSettings(Json config, SettingTexts& settings) {
  std::vector<std::string> steps;
  Json poolings = Json::array();
  for (const Json& step : config[kSentenceModulesKey]) {
    const auto type = step.at("type").get<std::string>();
    steps.push_back(type.substr(type.rfind('.') + 1));
    if (steps.back() == "Pooling") poolings.push_back(step);
  }
  settings["the list of steps"] = absl::StrJoin(steps, " + ");
  config[kSentenceModulesKey] = poolings;
  if (const auto pooling = SentenceSteps::From(*Options::Parse(config.dump())))
    settings.merge(pooling->Computation());
}

// Describes the settings that differ. Empty if none do, or if either side has no settings.
std::string DifferencesBetween(SettingTexts offered, SettingTexts served) {
  if (offered.empty() || served.empty()) return "";
  const auto spell_out_unset = [](const SettingTexts& one, SettingTexts& other) {
    for (const auto& [key, value] : one) {
      if (IsOffUnlessSet(key) && value != "false" && value != "null") other.emplace(key, "unset");
    }
  };
  spell_out_unset(offered, served);
  spell_out_unset(served, offered);
  std::vector<std::string> differences;
  for (const auto& [key, value] : offered) {
    if (const auto own = served.find(key); own != served.end() && own->second != value)
      differences.push_back(Printable(absl::StrCat(key, " (", value, ", not ", own->second, ")")));
  }
  return absl::StrJoin(differences, ", ");
}

bool NamesAnArchitecture(const Json& config) {
  return config.contains("architecture") || config.contains("architectures") ||
         config.contains("model_type");
}

absl::StatusOr<std::string> DifferencesOf(std::string_view description,
                                          const DescribedModule& module) {
  if (description == module.config) return "";
  const absl::StatusOr<Json> config = ParsePythonJson(description);
  if (module.config.empty())
    return DifferencesBetween(SettingsIn(description), module.exported_from);
  if (config.ok() && !NamesAnArchitecture(*config))
    return DifferencesBetween(SettingsIn(description), SettingsIn(module.config));
  ABSL_ASSIGN_OR_RETURN(BuiltInFacts served, FactsOfBuiltIn(module.config));
  const absl::StatusOr<BuiltInFacts> offered = FactsOfBuiltIn(description);
  ABSL_RETURN_IF_ERROR(Annotate(offered.status(), "the config.json beside the weights"));
  if (served.computation.empty() || offered->computation.empty())
    return DifferencesBetween(SettingsIn(description), SettingsIn(module.config));
  served.computation.emplace("pooling_mode", "none");
  return DifferencesBetween(offered->computation, std::move(served.computation));
}

}  // namespace

SettingTexts SettingsIn(std::string_view description) {
  SettingTexts settings;
  const Json config = ParsePythonJson(description).value_or(Json());
  if (NamesAnArchitecture(config)) AddSettingsUnder("", config, settings);
  if (!config.contains(kSentenceModulesKey)) return settings;
  // An unsupported pooling is compared only by its step's name.
  CatchErrors([&] {
    AddSentenceSettings(config, settings);
    return absl::OkStatus();
  }).IgnoreError();
  return settings;
}

std::string BuiltInModuleFor(std::string_view description, const std::string& served_config) {
  if (description == served_config) return "";
  const BuiltInFacts served = FactsOfBuiltIn(served_config).value_or(BuiltInFacts());
  BuiltInFacts offered = FactsOfBuiltIn(description).value_or(BuiltInFacts());
  // Another task has other inputs or outputs, which would break the model's clients.
  const auto kind_of = [](BuiltInFacts facts) {
    return std::pair(facts.computation[kFamilyKey], facts.computation["architectures"]);
  };
  if (served.computation.empty() || kind_of(offered) != kind_of(served)) return "";
  std::string config(description);
  // A bare encoder is pooled as before.
  if (served.computation.contains("pooling_mode") &&
      !offered.computation.contains("pooling_mode")) {
    Json merged = *ParsePythonJson(description);
    for (const Json own = *ParsePythonJson(served_config);
         const char* key : {kSentenceModulesKey, kSentenceWidthKey}) {
      if (own.contains(key)) merged[key] = own[key];
    }
    config = merged.dump(2) + "\n";
    offered = FactsOfBuiltIn(config).value_or(served);
  }
  return offered == served ? "" : config;
}

bool HasWeightedSteps(std::string_view description) {
  const Json config = ParsePythonJson(description).value_or(Json());
  return config.contains(kSentenceModulesKey) &&
         !SentenceFoldersIn(config[kSentenceModulesKey].dump()).with_weights.empty();
}

std::string DifferencesFrom(const DescribedModule& module, std::string_view description) {
  return DifferencesOf(description, module).value_or("");
}

absl::Status CheckDescription(std::string_view description, const DescribedModule& module) {
  ABSL_ASSIGN_OR_RETURN(const std::string differences, DifferencesOf(description, module));
  if (differences.empty()) return absl::OkStatus();
  return InvalidArgument(
      "the folder describes another model than the one that serves: it differs in ", differences,
      module.config.empty() ? "; export that model and replace the module with it, or if that is "
                              "done, touch the module and run `torchctl load`"
                            : "; push it with --create, or put its files in the model's folder");
}

absl::Status CheckSameEncoder(const DescribedModule& module, const DescribedModule& before) {
  std::string differences;
  if (Json config = ParsePythonJson(module.config).value_or(Json()); config.is_object()) {
    config.erase(kSentenceModulesKey);
    config.erase(kSentenceWidthKey);
    ABSL_ASSIGN_OR_RETURN(differences, DifferencesOf(config.dump(), before));
  } else {
    differences =
        DifferencesBetween(module.exported_from, before.config.empty() ? before.exported_from
                                                                       : SettingsIn(before.config));
  }
  if (differences.empty()) return absl::OkStatus();
  return InvalidArgument("the module has changed in ", differences,
                         ", and its weights have not (if they suit it, run `torchctl load`)");
}

}  // namespace torchd
