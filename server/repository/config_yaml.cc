#include "server/repository/config_yaml.h"

#include <set>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "google/protobuf/descriptor.h"
#include "yaml-cpp/yaml.h"

#include "core/format/array_file.h"
#include "core/format/array_json.h"
#include "core/format/text.h"
#include "proto/values.h"
#include "server/repository/config_proto.h"

namespace torchd {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

// Aliases let a short file stand for a huge or endless tree.
constexpr size_t kMaxInlineSample = size_t{16} << 20U;

absl::Status At(const YAML::Node& node, const absl::Status& status) {
  return Annotate(status, absl::StrCat("line ", node.Mark().line + 1));
}

absl::Status Expected(const YAML::Node& node, std::string_view key, std::string_view what) {
  return At(node, absl::InvalidArgumentError(
                      absl::StrCat(Quote(key), " must be ", what,
                                   node.IsScalar() ? ", not " + Quote(node.Scalar()) : "")));
}

// Calls `visit` with each key and value of a mapping. An empty value counts as an empty mapping.
absl::Status ForEachKey(
    const YAML::Node& node, std::string_view name,
    absl::FunctionRef<absl::Status(const YAML::Node&, const YAML::Node&)> visit) {
  if (node.IsNull()) return absl::OkStatus();
  if (!node.IsMap()) return Expected(node, name, "a mapping of keys to values");
  std::set<std::string> keys;
  for (const auto& item : node) {
    if (!keys.insert(item.first.Scalar()).second) {
      return At(item.first, absl::InvalidArgumentError(absl::StrCat(
                                "the key ", Quote(item.first.Scalar()), " is repeated")));
    }
    ABSL_RETURN_IF_ERROR(visit(item.first, item.second));
  }
  return absl::OkStatus();
}

// A list's members. One value where a list belongs counts as a list of one.
std::vector<YAML::Node> Members(const YAML::Node& node) {
  if (node.IsNull()) return {};
  if (!node.IsSequence()) return {node};
  return {node.begin(), node.end()};
}

// Typed by its look, unless it is quoted. Integers are decimal: 010 is ten.
PlainValue ScalarValue(const YAML::Node& node) {
  if (node.IsNull()) return {};
  if (node.Tag() == "!") return node.Scalar();
  if (int64_t number = 0; absl::SimpleAtoi(node.Scalar(), &number)) return number;
  if (double number = 0; YAML::convert<double>::decode(node, number)) return number;
  if (bool truth = false; node.Scalar().size() > 1 && YAML::convert<bool>::decode(node, truth))
    return truth;
  return node.Scalar();
}

absl::Status ReadMessage(const YAML::Node& node, std::string_view name, Message& message);

absl::Status ReadDuration(const YAML::Node& node, std::string_view name, Message& message) {
  absl::Duration duration;
  if (!absl::ParseDuration(absl::StrReplaceAll(node.Scalar(), {{" ", ""}}), &duration)) {
    return Expected(node, name, "a time with its unit, such as 2ms");
  }
  auto& proto = *google::protobuf::DynamicCastMessage<google::protobuf::Duration>(&message);
  proto.set_seconds(absl::IDivDuration(duration, absl::Seconds(1), &duration));
  proto.set_nanos(static_cast<int32_t>(absl::ToInt64Nanoseconds(duration)));
  return absl::OkStatus();
}

// Sets a singular field, or adds to a repeated one.
absl::Status ReadValue(const YAML::Node& node, std::string_view name, const FieldDescriptor* field,
                       Message& message) {
  const google::protobuf::Reflection& access = *message.GetReflection();
  const bool add = field->is_repeated();
  if (field->cpp_type() == FieldDescriptor::CPPTYPE_MESSAGE) {
    Message& inner =
        add ? *access.AddMessage(&message, field) : *access.MutableMessage(&message, field);
    const bool is_duration = field->message_type() == google::protobuf::Duration::descriptor();
    return is_duration ? ReadDuration(node, name, inner) : ReadMessage(node, name, inner);
  }
  if (field->cpp_type() == FieldDescriptor::CPPTYPE_INT64) {
    int64_t number = 0;
    if (!absl::SimpleAtoi(node.Scalar(), &number))
      return Expected(node, name, add ? "whole numbers, with -1 for any size" : "a whole number");
    add ? access.AddInt64(&message, field, number) : access.SetInt64(&message, field, number);
  } else if (!node.IsScalar()) {
    return Expected(node, name, "a single value");
  } else if (field->cpp_type() == FieldDescriptor::CPPTYPE_BOOL) {
    bool truth = false;
    if (!YAML::convert<bool>::decode(node, truth)) return Expected(node, name, "true or false");
    access.SetBool(&message, field, truth);
  } else if (field->cpp_type() == FieldDescriptor::CPPTYPE_ENUM) {
    const absl::StatusOr<DType> dtype = ParseDType(node.Scalar());
    ABSL_RETURN_IF_ERROR(At(node, dtype.status()));
    access.SetEnumValue(&message, field, ToProto(*dtype));
  } else {
    add ? access.AddString(&message, field, node.Scalar())
        : access.SetString(&message, field, node.Scalar());
  }
  return absl::OkStatus();
}

absl::Status ReadField(const YAML::Node& node, const FieldDescriptor* field, Message& message) {
  if (field->is_map()) {
    return ForEachKey(
        node, field->name(), [&](const YAML::Node& key, const YAML::Node& value) -> absl::Status {
          Message& entry = *message.GetReflection()->AddMessage(&message, field);
          ABSL_RETURN_IF_ERROR(
              ReadValue(key, field->name(), field->message_type()->map_key(), entry));
          return ReadValue(value, key.Scalar(), field->message_type()->map_value(), entry);
        });
  }
  for (const YAML::Node& member : field->is_repeated() ? Members(node) : std::vector{node}) {
    ABSL_RETURN_IF_ERROR(ReadValue(member, field->name(), field, message));
  }
  return absl::OkStatus();
}

absl::Status ReadMessage(const YAML::Node& node, std::string_view name, Message& message) {
  const google::protobuf::Descriptor& type = *message.GetDescriptor();
  if (&type == v1::Sample::descriptor()) return absl::OkStatus();  // needs the inputs' dtypes first
  // A kind's parents may stand for the kind.
  if (&type == v1::KindConfig::descriptor() && !node.IsMap())
    return ReadField(node, type.field(0), message);
  std::vector<std::string> keys;
  keys.reserve(type.field_count());
  for (int i = 0; i < type.field_count(); ++i) keys.emplace_back(type.field(i)->name());
  if (!node.IsNull() && !node.IsMap())
    return Expected(node, name, "a mapping with any of the keys " + QuoteList(keys));
  return ForEachKey(
      node, name, [&](const YAML::Node& key, const YAML::Node& value) -> absl::Status {
        if (const FieldDescriptor* field = type.FindFieldByName(key.Scalar()))
          return ReadField(value, field, message);
        return At(key, absl::InvalidArgumentError(absl::StrCat(
                           "unknown key ", Quote(key.Scalar()), DidYouMean(key.Scalar(), keys),
                           "; the keys here are: ", QuoteList(keys, keys.size()))));
      });
}

absl::Status AppendJson(const YAML::Node& node, size_t depth, std::string& json) {
  if (depth > kMaxRank || json.size() > kMaxInlineSample) {
    return absl::InvalidArgumentError(
        "it is too large or too deep to write inline; use a .npy file");
  }
  if (node.IsSequence() || node.IsMap()) {
    json += node.IsMap() ? '{' : '[';
    for (std::string_view comma; const auto& item : node) {
      json += std::exchange(comma, ",");
      if (node.IsMap()) absl::StrAppend(&json, "\"", absl::CHexEscape(item.first.Scalar()), "\":");
      ABSL_RETURN_IF_ERROR(
          AppendJson(node.IsMap() ? item.second : YAML::Node(item), depth + 1, json));
    }
    json += node.IsMap() ? '}' : ']';
    return absl::OkStatus();
  }
  const PlainValue value = ScalarValue(node);
  if (const auto* number = std::get_if<int64_t>(&value)) absl::StrAppend(&json, *number);
  if (const auto* number = std::get_if<double>(&value)) json += NumberAsJson(*number);
  if (const auto* truth = std::get_if<bool>(&value)) json += *truth ? "true" : "false";
  if (const auto* text = std::get_if<std::string>(&value))
    absl::StrAppend(&json, "\"", absl::CHexEscape(*text), "\"");
  if (node.IsNull()) json += "null";
  return absl::OkStatus();
}

absl::StatusOr<PlainValue> ReadSampleValue(const YAML::Node& node, std::optional<DType> dtype,
                                           FileReader read_file) {
  if (node.IsScalar() && IsArrayFileName(node.Scalar())) {
    ABSL_ASSIGN_OR_RETURN(const std::string bytes, read_file(node.Scalar()));
    absl::StatusOr<Array> array = ArrayFromFileContents(bytes, dtype);
    if (!array.ok()) return Annotate(array.status(), Printable(node.Scalar()));
    return *std::move(array);
  }
  if (node.IsNull() || (node.IsScalar() && !dtype)) return ScalarValue(node);
  std::string json;
  ABSL_RETURN_IF_ERROR(AppendJson(node, 0, json));
  return ArrayFromJson(json, dtype);
}

absl::Status ReadSample(const YAML::Node& node, FileReader read_file, const ModelConfig& config,
                        PlainValues& sample) {
  return ForEachKey(
      node, "samples", [&](const YAML::Node& key, const YAML::Node& given) -> absl::Status {
        std::optional<DType> dtype;
        for (const auto& [name, input] : config.inputs) {
          if ((input.rename.empty() ? name : input.rename) == key.Scalar()) dtype = input.dtype;
        }
        absl::StatusOr<PlainValue> value = ReadSampleValue(given, dtype, read_file);
        ABSL_RETURN_IF_ERROR(
            At(key, Annotate(value.status(), absl::StrCat("sample input ", Quote(key.Scalar())))));
        sample.push_back({key.Scalar(), *std::move(value)});
        return absl::OkStatus();
      });
}

}  // namespace

absl::StatusOr<ModelConfig> ParseConfigYaml(const std::string& text, FileReader read_file) {
  try {
    std::vector<YAML::Node> documents;
    for (const YAML::Node& document : YAML::LoadAll(text)) {
      if (!document.IsNull()) documents.push_back(document);
    }
    if (documents.empty()) return ModelConfig();
    if (documents.size() > 1)
      return At(documents[1], absl::InvalidArgumentError("a second YAML document starts here"));
    const YAML::Node& root = documents[0];
    v1::ModelConfig proto;
    ABSL_RETURN_IF_ERROR(ReadMessage(root, "the config", proto));
    ABSL_ASSIGN_OR_RETURN(ModelConfig config, FromProto(proto));
    for (size_t i = 0; i < config.samples.size(); ++i) {
      ABSL_RETURN_IF_ERROR(
          ReadSample(Members(root["samples"])[i], read_file, config, config.samples[i]));
    }
    return config;
  } catch (const YAML::Exception& error) {
    return absl::InvalidArgumentError(
        absl::StrCat("line ", error.mark.line + 1, ": not valid YAML: ", Printable(error.msg)));
  }
}

}  // namespace torchd
