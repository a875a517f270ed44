#include "core/serving/descriptions.h"

#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

#include "core/format/json.h"
#include "core/format/nested.h"
#include "core/format/text.h"
#include "core/module/eager/sentence_pooling.h"
#include "core/module/eager/served_eager.h"
#include "core/tensor/errors.h"

namespace torchd {
namespace {

using Json = nlohmann::json;
using SettingTexts = std::map<std::string, std::string>;

constexpr size_t kMaxSettings = 512;

// About training, generating or the files. Sizes that a table may outgrow are left to the fit.
bool IsHarmless(const std::string& key) {
  if (key == "pad_token_id") return false;  // RoBERTa counts its positions from it
  return MatchesAny(std::vector<std::string>{"_*",
                                             "*drop*",
                                             "*dtype",
                                             "*init*",
                                             "*label*",
                                             "*loss*",
                                             "*_token_id",
                                             "*_version",
                                             "architectures",
                                             "auto_map",
                                             "do_sample",
                                             "early_stopping",
                                             "finetuning_task",
                                             "gradient_checkpointing",
                                             "length_penalty",
                                             "mask_*",
                                             "max_length",
                                             "min_length",
                                             "no_repeat_ngram_size",
                                             "num_beams",
                                             "pretrained_cfg",
                                             "problem_type",
                                             "sentence_transformers_*",
                                             "task_specific_params",
                                             "tokenizer_class",

                                             "top_p",
                                             "transformers_weights",
                                             "use_cache",
                                             "vocab_size"},
                    key);
}

// Any other key that only one config has may just be a default that is spelled out.
bool IsOffUnlessSet(const std::string& key) {
  return MatchesAny(
      std::vector<std::string>{"add_cross_attention", "is_decoder", "model_args.*",
                               "quantization_config.*", "rope_scaling.*", "torchd_unsupported"},
      key);
}

void AddSettingsUnder(const std::string& path, const Json& object, SettingTexts& settings) {
  for (const auto& [key, value] : object.items()) {
    if (IsHarmless(key) || (key == "pad_token_id" && value.is_null()) ||
        settings.size() >= kMaxSettings)
      continue;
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
  if (const auto pooling = SentencePooling::From(*Options::Parse(config.dump())))
    settings.merge(pooling->Computation());
}

std::vector<std::string> DifferencesBetween(SettingTexts offered, SettingTexts served) {
  if (served.empty()) return {};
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
  return differences;
}

bool NamesAnArchitecture(const Json& config) {
  return config.contains("architecture") || config.contains("architectures") ||
         config.contains("model_type");
}

}  // namespace

SettingTexts SettingsIn(std::string_view description) {
  SettingTexts settings;
  const Json config = ParseJson(description).value_or(Json());
  if (!NamesAnArchitecture(config)) return settings;
  AddSettingsUnder("", config, settings);
  if (!config.contains(kSentenceModulesKey)) return settings;
  // A pooling that is not built in is known by its step's name alone.
  CatchErrors([&] {
    AddSentenceSettings(config, settings);
    return absl::OkStatus();
  }).IgnoreError();
  return settings;
}

absl::Status CheckDescription(std::string_view description, std::string_view module_config,
                              const SettingTexts& exported_from) {
  if (description == module_config) return absl::OkStatus();
  const absl::StatusOr<Json> config = ParseJson(description);
  if (config.ok() && !NamesAnArchitecture(*config)) return absl::OkStatus();
  SettingTexts served = exported_from;
  SettingTexts offered = SettingsIn(description);
  if (!module_config.empty()) {
    ABSL_ASSIGN_OR_RETURN(served, BuiltInComputation(module_config));
    const absl::StatusOr<SettingTexts> built = BuiltInComputation(description);
    ABSL_RETURN_IF_ERROR(Annotate(built.status(), "the folder's config.json"));
    if (served.empty() || built->empty()) {
      served = SettingsIn(module_config);
    } else {
      offered = *built;
      served.emplace("pooling_mode", "none");
    }
  }
  const std::vector<std::string> differences =
      DifferencesBetween(std::move(offered), std::move(served));
  if (differences.empty()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "the folder describes another model than the one that serves: it differs in ",
      absl::StrJoin(differences, ", "),
      module_config.empty() ? "; export that model, and replace the module with it"
                            : "; push it with --create, or put its files in the model's folder"));
}

}  // namespace torchd
