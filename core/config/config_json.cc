#include "core/config/config_json.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <stdexcept>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "nlohmann/json.hpp"

#include "core/base/json.h"
#include "core/base/text.h"
#include "core/config/fields.h"
#include "core/format/sha256.h"

namespace torchd {
namespace {

using Json = nlohmann::json;
using fields::Stored;

DType DTypeFrom(const Json& name) {
  const std::optional<DType> dtype = DTypeFromName(name.get<std::string>());
  if (!dtype) throw std::invalid_argument("unknown dtype");
  return *dtype;
}

// A sample's value is {"name": ..., TYPE: ...}. Floats are stored as their bits: JSON has no NaN.
Json WriteValue(const NamedPlainValue& named) {
  Json json = {{"name", named.name}, {"kind", named.kind}};
  if (const auto* array = std::get_if<Array>(&named.value)) {
    json["tensor"] = {{"dtype", Name(array->type.dtype)},
                      {"shape", array->type.shape},
                      {"base64", absl::Base64Escape(array->data)}};
  }
  if (const auto* value = std::get_if<int64_t>(&named.value)) json["int"] = *value;
  if (const auto* value = std::get_if<double>(&named.value))
    json["float_bits"] = std::bit_cast<uint64_t>(*value);
  if (const auto* value = std::get_if<bool>(&named.value)) json["bool"] = *value;
  if (const auto* value = std::get_if<std::string>(&named.value)) json["string"] = *value;
  return json;
}

PlainValue ReadValue(const Json& json) {
  if (json.contains("int")) return json["int"].get<int64_t>();
  if (json.contains("float_bits")) return std::bit_cast<double>(json["float_bits"].get<uint64_t>());
  if (json.contains("bool")) return json["bool"].get<bool>();
  if (json.contains("string")) return json["string"].get<std::string>();
  if (!json.contains("tensor")) return {};
  const Json& tensor = json["tensor"];
  Array array{.type = {DTypeFrom(tensor.at("dtype")), tensor.at("shape").get<Shape>()}};
  if (!absl::Base64Unescape(tensor.at("base64").get<std::string>(), &array.data)) {
    throw std::invalid_argument("bad base64");
  }
  return array;
}

template <typename T>
std::string StoredKey(std::string_view key, const T& /*value*/) {
  return absl::StrCat(key, std::is_convertible_v<T, std::optional<absl::Duration>> ? "_ns" : "");
}

template <typename T>
Json Write(const T& value, Stored stored = Stored::kAlways) {
  if constexpr (fields::Section<T>) {
    Json json = Json::object();
    fields::ForEach(value, [&](const auto& field, const auto& member) {
      Json written = Write(member, field.stored);
      if (field.stored == Stored::kUnlessDefault && written == Write(T().*field.member)) return;
      if (field.stored != Stored::kNever) json[StoredKey(field.key, member)] = std::move(written);
    });
    return json;
  } else if constexpr (fields::Optional<T>) {
    return value ? Write(*value) : Json();
  } else if constexpr (fields::List<T>) {
    Json json = Json::array();
    for (const auto& member : value) json.push_back(Write(member));
    return json;
  } else if constexpr (fields::Map<T>) {
    Json json = Json::object();
    for (const auto& [name, member] : value) json[name] = Write(member);
    return json;
  } else if constexpr (std::is_same_v<T, NamedPlainValue>) {
    return WriteValue(value);
  } else if constexpr (std::is_same_v<T, absl::Duration>) {
    return absl::ToInt64Nanoseconds(value);
  } else if constexpr (std::is_same_v<T, double>) {
    if (stored == Stored::kAsText) return absl::StrFormat("%.17g", value);
    return std::min(value, DBL_MAX);  // JSON has no infinity
  } else if constexpr (std::is_enum_v<T>) {
    return Name(value);
  } else {
    return value;
  }
}

// An absent key leaves its member as it is. Throws if a value has the wrong type.
template <typename T>
void Read(const Json& json, T& value) {
  if constexpr (fields::Section<T>) {
    fields::ForEach(value, [&](const auto& field, auto& member) {
      const std::string key = StoredKey(field.key, member);
      if (json.get_ref<const Json::object_t&>().contains(key)) Read(json[key], member);
    });
  } else if constexpr (fields::Optional<T>) {
    Read(json, value.emplace());
  } else if constexpr (fields::List<T>) {
    for (const Json& member : json.get_ref<const Json::array_t&>())
      Read(member, value.emplace_back());
  } else if constexpr (fields::Map<T>) {
    for (const auto& [name, member] : json.get_ref<const Json::object_t&>())
      Read(member, value[name]);
  } else if constexpr (std::is_same_v<T, NamedPlainValue>) {
    value = {json.at("name"), ReadValue(json), json.at("kind")};
  } else if constexpr (std::is_same_v<T, absl::Duration>) {
    value = absl::Nanoseconds(json.get<int64_t>());
  } else if constexpr (std::is_same_v<T, double>) {
    value = json.is_string() ? std::stod(json.get<std::string>()) : json.get<double>();
  } else if constexpr (std::is_same_v<T, DType>) {
    value = DTypeFrom(json);
  } else if constexpr (std::is_same_v<T, Precision>) {
    value = PrecisionFromName(json.get<std::string>()).value();
  } else {
    json.get_to(value);
  }
}

void AddSettings(const Json& json, const std::string& key,
                 std::map<std::string, std::string>& settings) {
  if (json.is_object()) {
    for (const auto& [name, member] : json.items())
      AddSettings(member, PathTo(key, name), settings);
  } else if (key == "samples" || key == "gates" || key == "declared.inputs" ||
             key == "declared.outputs") {
    for (const auto& [index, member] : json.items())
      settings[PathTo(key, index)] = Sha256Of(member.dump()).substr(0, 12);
  } else if (key.ends_with("_ns") && json.is_number()) {
    settings[key.substr(0, key.size() - 3)] =
        absl::FormatDuration(absl::Nanoseconds(json.get<int64_t>()));
  } else if (std::string text = json.is_string() ? json.get<std::string>() : json.dump();
             !text.empty()) {
    settings[key] = std::move(text);
  }
}

}  // namespace

std::string ToJson(const ModelConfig& config) {
  return Write(config).dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

absl::StatusOr<ModelConfig> ParseModelConfig(std::string_view json) {
  try {
    const Json stored = Json::parse(json);
    ModelConfig config{.optimize = false};  // store format 1 had no optimiser
    Read(stored, config);
    ABSL_RETURN_IF_ERROR(Annotate(CheckUnderstood(stored, Write(config)), "the stored config"));
    return config;
  } catch (const std::exception& error) {
    return DataLoss("the stored config is damaged: ", CauseOf(error));
  }
}

std::map<std::string, std::string> Settings(const ModelConfig& config) {
  std::map<std::string, std::string> settings;
  AddSettings(Json::parse(ToJson(config)), "", settings);
  return settings;
}

}  // namespace torchd
