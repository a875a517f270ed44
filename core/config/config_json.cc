#include "core/config/config_json.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <stdexcept>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "nlohmann/json.hpp"

#include "core/base/json.h"
#include "core/base/text.h"
#include "core/format/sha256.h"

namespace torchd {
namespace {

using Json = nlohmann::json;

DType DTypeFrom(const Json& name) {
  const std::optional<DType> dtype = DTypeFromName(name.get<std::string>());
  if (!dtype) throw std::invalid_argument("unknown dtype");
  return *dtype;
}

// A sample's value is {"name": ..., TYPE: ...}. Floats are stored as their bits: JSON has no NaN.
Json Write(const NamedPlainValue& named) {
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

Json Write(const PlainValues& values) {
  Json json = Json::array();
  for (const NamedPlainValue& value : values) json.push_back(Write(value));
  return json;
}

PlainValues ReadValues(const Json& json) {
  PlainValues values;
  for (const Json& value : json)
    values.push_back({value.at("name"), ReadValue(value), value.at("kind")});
  return values;
}

// From text, as JSON has no infinity.
double ReadNumber(const Json& text) { return std::stod(text.get<std::string>()); }

absl::Duration DurationIn(const Json& json) { return absl::Nanoseconds(json.get<int64_t>()); }

void ReadRollout(const Json& json, ModelConfig& config) {
  for (const Json& gate : json.at("gates")) {
    config.gates.push_back({gate.at("name"), ReadValues(gate.at("inputs")),
                            ReadValues(gate.at("outputs")), gate.at("tolerance"),
                            gate.at("relative_tolerance")});
  }
  const Json& rollback = json.at("auto_rollback");
  config.auto_rollback = {rollback.at("enabled"), rollback.at("max_failure_rate"),
                          rollback.at("min_requests"), DurationIn(rollback.at("period_ns"))};
  config.retention = {json.at("retention").at("max_versions"),
                      absl::ToInt64Milliseconds(DurationIn(json.at("retention").at("max_age_ns")))};
  config.source = {json.at("source").at("path"), json.at("source").at("marker")};
}

void WriteRollout(const ModelConfig& config, Json& json) {
  json["gates"] = Json::array();
  for (const Gate& gate : config.gates) {
    // JSON has no infinity.
    json["gates"].push_back({{"name", gate.name},
                             {"inputs", Write(gate.inputs)},
                             {"outputs", Write(gate.outputs)},
                             {"tolerance", std::min(gate.tolerance, DBL_MAX)},
                             {"relative_tolerance", std::min(gate.relative_tolerance, DBL_MAX)}});
  }
  json["auto_rollback"] = {{"enabled", config.auto_rollback.enabled},
                           {"max_failure_rate", config.auto_rollback.max_failure_rate},
                           {"min_requests", config.auto_rollback.min_requests},
                           {"period_ns", absl::ToInt64Nanoseconds(config.auto_rollback.period)}};
  json["retention"] = {
      {"max_versions", config.retention.max_versions},
      {"max_age_ns", absl::ToInt64Nanoseconds(absl::Milliseconds(config.retention.max_age_ms))}};
  json["source"] = {{"path", config.source.path}, {"marker", config.source.marker}};
}

Json Write(const std::vector<DeclaredValue>& values) {
  Json list = Json::array();
  for (const DeclaredValue& value : values) {
    Json json = {{"name", value.name},
                 {"shape", value.shape},
                 {"optional", value.optional},
                 {"format", value.format},
                 {"labels", value.labels}};
    if (value.dtype) json["dtype"] = Name(*value.dtype);
    if (value.module_shape) json["module_shape"] = *value.module_shape;
    list.push_back(std::move(json));
  }
  return list;
}

std::vector<DeclaredValue> ReadDeclared(const Json& list) {
  std::vector<DeclaredValue> values;
  for (const Json& json : list) {
    DeclaredValue& value = values.emplace_back();
    json.at("name").get_to(value.name);
    json.at("shape").get_to(value.shape);
    json.at("optional").get_to(value.optional);
    json.at("format").get_to(value.format);
    json.at("labels").get_to(value.labels);
    if (json.contains("dtype")) value.dtype = DTypeFrom(json["dtype"]);
    if (json.contains("module_shape")) value.module_shape = json["module_shape"].get<Shape>();
  }
  return values;
}

void AddSettings(const Json& json, const std::string& key,
                 std::map<std::string, std::string>& settings) {
  if (json.is_object() || key == "samples" || key == "gates" || key == "declared.inputs" ||
      key == "declared.outputs") {
    for (const auto& [name, member] : json.items()) {
      if (json.is_object()) {
        AddSettings(member, PathTo(key, name), settings);
      } else {
        settings[PathTo(key, name)] = Sha256Of(member.dump()).substr(0, 12);
      }
    }
  } else if (key.ends_with("_ns") && json.is_number()) {
    settings[key.substr(0, key.size() - 3)] = absl::FormatDuration(DurationIn(json));
  } else if (std::string text = json.is_string() ? json.get<std::string>() : json.dump();
             !text.empty()) {
    settings[key] = std::move(text);
  }
}

ModelConfig Read(const Json& json) {
  const Json& checkpoint = json.at("checkpoint");
  ModelConfig config;
  config.method = json.at("method");
  config.batching = {json.at("batching").at("max_size"),
                     DurationIn(json.at("batching").at("max_wait_ns"))};
  config.max_queue = json.at("max_queue");
  config.max_streams = json.at("max_streams");
  config.keep_warm = json.at("keep_warm");
  config.device = json.at("device");
  config.kinds = json.at("kinds");
  config.checkpoint = {.optional = checkpoint.at("optional"),
                       .allow_non_finite = checkpoint.at("allow_non_finite"),
                       .tied = checkpoint.at("tied"),
                       .rename = checkpoint.at("rename"),
                       .resizable = checkpoint.at("resizable"),
                       .allow_narrowing = checkpoint.at("allow_narrowing"),
                       .key = checkpoint.at("key")};
  for (const auto& [name, stored] : json.at("inputs").items()) {
    InputConfig& input = config.inputs[name];
    input.rename = stored.at("rename");
    input.kind = stored.at("kind");
    if (stored.contains("dtype")) input.dtype = DTypeFrom(stored["dtype"]);
    if (stored.contains("shape")) input.shape = stored["shape"].get<Shape>();
    if (stored.contains("pad"))
      input.pad = {stored["pad"].at("dim"), ReadNumber(stored["pad"].at("value"))};
  }
  for (const auto& [name, stored] : json.at("outputs").items())
    config.outputs[name] = {stored.at("rename"), stored.at("kind"), stored.value("trim", Shape())};
  for (const Json& stored : json.at("samples")) config.samples.push_back(ReadValues(stored));
  ReadRollout(json, config);
  config.max_request_size = json.value("max_request_size", int64_t{0});
  config.max_run_memory = json.value("max_run_memory", int64_t{0});
  config.optimize = json.value("optimize", false);
  config.precision = PrecisionFromName(json.value("precision", "fp32")).value();
  config.max_workers = json.value("max_workers", int64_t{0});
  if (json.contains("max_run_time_ns")) config.max_run_time = DurationIn(json["max_run_time_ns"]);
  config.allow_train_mode = json.value("allow_train_mode", false);
  config.allow_unchecked_inputs = json.value("allow_unchecked_inputs", false);
  if (const auto declared = json.find("declared"); declared != json.end()) {
    config.declared.max_batch_size = declared->at("max_batch_size");
    config.declared.allows_timeouts = declared->at("allows_timeouts");
    config.declared.default_priority_level = declared->value("default_priority_level", int64_t{0});
    config.declared.inputs = ReadDeclared(declared->at("inputs"));
    config.declared.outputs = ReadDeclared(declared->at("outputs"));
  }
  return config;
}

Json Write(const ModelConfig& config) {
  Json json = {{"method", config.method},
               {"inputs", Json::object()},
               {"outputs", Json::object()},
               {"samples", Json::array()},
               {"batching",
                {{"max_size", config.batching.max_size},
                 {"max_wait_ns", absl::ToInt64Nanoseconds(config.batching.max_wait)}}},
               {"max_queue", config.max_queue},
               {"max_streams", config.max_streams},
               {"keep_warm", config.keep_warm},
               {"device", config.device},
               {"optimize", config.optimize},
               {"precision", Name(config.precision)},
               {"max_workers", config.max_workers},
               {"kinds", config.kinds},
               {"checkpoint",
                {{"optional", config.checkpoint.optional},
                 {"allow_non_finite", config.checkpoint.allow_non_finite},
                 {"tied", config.checkpoint.tied},
                 {"rename", config.checkpoint.rename},
                 {"resizable", config.checkpoint.resizable},
                 {"allow_narrowing", config.checkpoint.allow_narrowing},
                 {"key", config.checkpoint.key}}}};
  for (const auto& [name, input] : config.inputs) {
    Json& stored = json["inputs"][name];
    stored["rename"] = input.rename;
    stored["kind"] = input.kind;
    if (input.dtype) stored["dtype"] = Name(*input.dtype);
    if (input.shape) stored["shape"] = *input.shape;
    if (input.pad)
      stored["pad"] = {{"dim", input.pad->dim},
                       {"value", absl::StrFormat("%.17g", input.pad->value)}};
  }
  for (const auto& [name, output] : config.outputs) {
    json["outputs"][name] = {{"rename", output.rename}, {"kind", output.kind}};
    if (!output.trim.empty()) json["outputs"][name]["trim"] = output.trim;
  }
  for (const PlainValues& sample : config.samples) json["samples"].push_back(Write(sample));
  WriteRollout(config, json);
  if (config.max_request_size != 0) json["max_request_size"] = config.max_request_size;
  if (config.max_run_memory != 0) json["max_run_memory"] = config.max_run_memory;
  if (config.max_run_time) json["max_run_time_ns"] = absl::ToInt64Nanoseconds(*config.max_run_time);
  if (config.allow_train_mode) json["allow_train_mode"] = true;
  if (config.allow_unchecked_inputs) json["allow_unchecked_inputs"] = true;
  if (config.declared != DeclaredValues()) {
    json["declared"] = {{"max_batch_size", config.declared.max_batch_size},
                        {"allows_timeouts", config.declared.allows_timeouts},
                        {"default_priority_level", config.declared.default_priority_level},
                        {"inputs", Write(config.declared.inputs)},
                        {"outputs", Write(config.declared.outputs)}};
  }
  return json;
}

}  // namespace

std::string ToJson(const ModelConfig& config) {
  return Write(config).dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

absl::StatusOr<ModelConfig> ParseModelConfig(std::string_view json) {
  try {
    const Json stored = Json::parse(json);
    ModelConfig config = Read(stored);
    ABSL_RETURN_IF_ERROR(Annotate(CheckUnderstood(stored, Write(config)), "the stored config"));
    return config;
  } catch (const std::exception& error) {
    return absl::DataLossError(absl::StrCat("the stored config is damaged: ", CauseOf(error)));
  }
}

std::map<std::string, std::string> Settings(const ModelConfig& config) {
  std::map<std::string, std::string> settings;
  AddSettings(Json::parse(ToJson(config)), "", settings);
  return settings;
}

}  // namespace torchd
