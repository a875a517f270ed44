#include "core/adapter/lora_config.h"

#include <re2/re2.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

#include "core/base/json.h"
#include "core/base/status.h"
#include "core/base/text.h"

namespace torchd {
namespace {

using OrderedJson = nlohmann::ordered_json;

constexpr size_t kMaxPatterns = 16'384;

// The settings that are supported, or that only matter in training.
// clang-format off
constexpr auto kKnownSettings = std::to_array<std::string_view>({
    "alpha_pattern", "auto_mapping", "base_model_name_or_path", "bias", "ensure_weight_tying",
    "eva_config", "exclude_modules", "fan_in_fan_out", "inference_mode", "init_lora_weights",
    "layers_pattern", "layers_to_transform", "lora_alpha", "lora_dropout", "megatron_core",
    "modules_to_save", "peft_type", "peft_version", "qalora_group_size", "r", "rank_pattern",
    "revision", "runtime_config", "target_modules", "task_type", "use_rslora"});
// clang-format on

// Other methods, such as PiSSA, change the base's weights before training starts.
constexpr auto kHarmlessInitializations =
    std::to_array<std::string_view>({"eva", "gaussian", "orthogonal"});

bool IsSet(const OrderedJson& value) { return !value.empty() && value != false; }

absl::Status UnsupportedSetting(std::string_view what) {
  return InvalidArgument(what,
                         " is not supported; save the result of peft's merge_and_unload() to a "
                         "folder of its own, and use that");
}

absl::Status CheckIsPlainLora(const OrderedJson& config) {
  const OrderedJson type = config.value("peft_type", OrderedJson());
  if (!type.is_string()) return InvalidArgument("it has no peft_type; expected LORA");
  if (type != "LORA")
    return UnsupportedSetting(absl::StrCat("the peft_type ", Quote(type.get<std::string>())));
  for (const auto& [key, value] : config.items()) {
    if (IsSet(value) && !key.starts_with('_') && std::ranges::count(kKnownSettings, key) == 0)
      return UnsupportedSetting(key == "use_dora" ? "DoRA (use_dora)"
                                                  : "the setting " + Quote(key));
  }
  const OrderedJson start = config.value("init_lora_weights", OrderedJson());
  if (start.is_string() &&
      std::ranges::count(kHarmlessInitializations,
                         absl::AsciiStrToLower(start.get<std::string>())) == 0) {
    return UnsupportedSetting(absl::StrCat("init_lora_weights ", Quote(start.get<std::string>()),
                                           ", which may change the base's weights,"));
  }
  return absl::OkStatus();
}

// A regular expression, or a list of names that a layer's path ends with, before `rest`.
std::shared_ptr<const RE2> LayersNamedBy(const OrderedJson& setting, std::string_view rest) {
  if (setting.empty()) return nullptr;
  std::vector<std::string> names;
  for (const OrderedJson& name : setting)
    names.push_back(RE2::QuoteMeta(name.is_string() ? name.get<std::string>() : name.dump()));
  auto regex = std::make_shared<const RE2>(
      setting.is_string() ? setting.get<std::string>()
                          : absl::StrCat(R"((.*\.)?()", absl::StrJoin(names, "|"), ")", rest),
      RE2::Quiet);
  return regex->ok() ? regex : nullptr;
}

absl::Status WrongSetting(std::string_view key, const OrderedJson& value,
                          std::string_view expected) {
  return InvalidArgument(key, " is ", Quote(value.dump()), "; expected ", expected);
}

}  // namespace

absl::StatusOr<LoraConfig> LoraConfig::Parse(std::string_view json) {
  ABSL_ASSIGN_OR_RETURN(const nlohmann::json checked, ParseJson(json));
  if (!checked.is_object()) return InvalidArgument("it is not a JSON object");
  // Parsed again, because the patterns' order matters.
  const OrderedJson config = OrderedJson::parse(json);
  ABSL_RETURN_IF_ERROR(CheckIsPlainLora(config));

  const auto read = [&](const char* key, const char* patterns_key) -> absl::StatusOr<ByLayer> {
    ByLayer numbers;
    const OrderedJson fallback = config.value(key, OrderedJson(numbers.fallback));
    if (!fallback.is_number()) return WrongSetting(key, fallback, "a number");
    numbers.fallback = fallback;
    const OrderedJson patterns = config.value(patterns_key, OrderedJson());
    if (!(patterns.is_object() || patterns.is_null()) || patterns.size() > kMaxPatterns)
      return WrongSetting(patterns_key, patterns,
                          absl::StrCat("an object of up to ", kMaxPatterns, " patterns"));
    for (const auto& [pattern, number] : patterns.items()) {
      const std::string name = absl::StrCat(patterns_key, " ", Quote(pattern));
      if (!number.is_number()) return WrongSetting(name, number, "a number");
      auto regex =
          std::make_shared<const RE2>(absl::StrCat(R"((.*\.)?()", pattern, ")"), RE2::Quiet);
      if (!regex->ok())
        return InvalidArgument(name, " cannot be read: ", Printable(regex->error()));
      numbers.patterns.emplace_back(std::move(regex), number);
    }
    return numbers;
  };
  LoraConfig lora;
  ABSL_ASSIGN_OR_RETURN(lora.rank_, read("r", "rank_pattern"));
  ABSL_ASSIGN_OR_RETURN(lora.alpha_, read("lora_alpha", "alpha_pattern"));
  const OrderedJson is_stabilized = config.value("use_rslora", OrderedJson(false));
  if (!is_stabilized.is_boolean() && !is_stabilized.is_null())
    return WrongSetting("use_rslora", is_stabilized, "true or false");
  lora.is_rank_stabilized_ = is_stabilized == true;
  const OrderedJson targets = config.value("target_modules", OrderedJson());
  if (targets != "all-linear") lora.targets_ = LayersNamedBy(targets, "");
  lora.excluded_ = LayersNamedBy(config.value("exclude_modules", OrderedJson()), "");
  if (const OrderedJson indexes = config.value("layers_to_transform", OrderedJson());
      targets.is_array())
    lora.indexes_ =
        LayersNamedBy(indexes.is_number() ? OrderedJson::array({indexes}) : indexes, R"(\..*)");
  return lora;
}

double LoraConfig::ByLayer::At(std::string_view layer) const {
  for (const auto& [pattern, number] : patterns) {
    if (RE2::FullMatch(layer, *pattern)) return number;
  }
  return fallback;
}

bool LoraConfig::Selects(std::string_view layer) const {
  const auto allows = [&](const std::shared_ptr<const RE2>& layers, bool if_it_matches) {
    return layers == nullptr || RE2::FullMatch(layer, *layers) == if_it_matches;
  };
  return allows(targets_, true) && allows(excluded_, false) && allows(indexes_, true);
}

double LoraConfig::ScaleOf(std::string_view layer) const {
  const double rank = RankOf(layer);
  return alpha_.At(layer) / (is_rank_stabilized_ ? std::sqrt(rank) : rank);
}

}  // namespace torchd
