#include "core/serving/model_config.h"

#include <algorithm>
#include <bit>
#include <stdexcept>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "nlohmann/json.hpp"

#include "core/format/text.h"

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

ModelConfig Read(const Json& json) {
  ModelConfig config{
      .method = json.at("method"),
      .batching = {.max_size = json.at("batching").at("max_size"),
                   .max_wait =
                       absl::Nanoseconds(json.at("batching").at("max_wait_ns").get<int64_t>())},
      .max_queue = json.at("max_queue"),
      .max_streams = json.at("max_streams"),
      .keep_warm = json.at("keep_warm"),
      .checkpoint = {.optional = json.at("checkpoint").at("optional"),
                     .allow_non_finite = json.at("checkpoint").at("allow_non_finite"),
                     .tied = json.at("checkpoint").at("tied")},
      .device = json.at("device"),
      .kinds = json.at("kinds")};
  for (const auto& [name, stored] : json.at("inputs").items()) {
    InputConfig& input = config.inputs[name];
    input.rename = stored.at("rename");
    input.kind = stored.at("kind");
    if (stored.contains("dtype")) input.dtype = DTypeFrom(stored["dtype"]);
    if (stored.contains("shape")) input.shape = stored["shape"].get<Shape>();
  }
  for (const auto& [name, stored] : json.at("outputs").items())
    config.outputs[name] = {stored.at("rename"), stored.at("kind")};
  for (const Json& stored : json.at("samples")) {
    PlainValues& sample = config.samples.emplace_back();
    for (const Json& value : stored)
      sample.push_back({value.at("name"), ReadValue(value), value.at("kind")});
  }
  return config;
}

}  // namespace

absl::Status Validate(const ModelConfig& config) {
  const auto refuse = [](std::string_view key, std::string_view rule) {
    return absl::InvalidArgumentError(absl::StrCat(key, " must be ", rule));
  };
  if (config.max_queue < 1) return refuse("max_queue", "at least 1");
  if (config.max_streams < 0) return refuse("max_streams", "at least 0");
  if (config.keep_warm < 0) return refuse("keep_warm", "at least 0");
  if (config.batching.max_size < 0) return refuse("batching.max_size", "at least 0");
  if (config.batching.max_wait < absl::ZeroDuration() ||
      config.batching.max_wait > absl::Seconds(10)) {
    return refuse("batching.max_wait", "between 0s and 10s");
  }
  const absl::StatusOr<KindHierarchy> kinds = KindHierarchy::Create(config.kinds);
  ABSL_RETURN_IF_ERROR(Annotate(kinds.status(), "kinds"));
  for (const auto& [name, output] : config.outputs)
    ABSL_RETURN_IF_ERROR(Annotate(kinds->Find(output.kind).status(), "output " + Quote(name)));
  for (const auto& [name, input] : config.inputs) {
    ABSL_RETURN_IF_ERROR(Annotate(kinds->Find(input.kind).status(), "input " + Quote(name)));
    if (input.shape && std::ranges::any_of(*input.shape, [](int64_t size) { return size < -1; })) {
      return refuse(absl::StrCat("the shape of input ", Quote(name)),
                    "made of sizes, and -1 for any size");
    }
  }
  return absl::OkStatus();
}

std::string ToJson(const ModelConfig& config) {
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
               {"kinds", config.kinds},
               {"checkpoint",
                {{"optional", config.checkpoint.optional},
                 {"allow_non_finite", config.checkpoint.allow_non_finite},
                 {"tied", config.checkpoint.tied}}}};
  for (const auto& [name, input] : config.inputs) {
    Json& stored = json["inputs"][name];
    stored["rename"] = input.rename;
    stored["kind"] = input.kind;
    if (input.dtype) stored["dtype"] = Name(*input.dtype);
    if (input.shape) stored["shape"] = *input.shape;
  }
  for (const auto& [name, output] : config.outputs)
    json["outputs"][name] = {{"rename", output.rename}, {"kind", output.kind}};
  for (const PlainValues& sample : config.samples) {
    Json& stored = json["samples"].emplace_back(Json::array());
    for (const NamedPlainValue& value : sample) stored.push_back(Write(value));
  }
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

absl::StatusOr<ModelConfig> ParseModelConfig(std::string_view json) {
  try {
    return Read(Json::parse(json));
  } catch (const std::exception& error) {
    return absl::DataLossError(
        absl::StrCat("the stored config is damaged: ", Printable(error.what())));
  }
}

}  // namespace torchd
