#include "server/config/config_yaml.h"

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/descriptor.pb.h"
#include "yaml-cpp/yaml.h"

#include "core/base/text.h"
#include "core/base/units.h"
#include "proto/values.h"
#include "server/config/config_proto.h"
#include "server/config/yaml_documents.h"
#include "server/config/yaml_nodes.h"
#include "server/config/yaml_values.h"

namespace torchd {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

absl::Status ReadMessage(const YAML::Node& node, std::string_view name, Message& message);

absl::Status ReadDuration(const YAML::Node& node, std::string_view name, Message& message) {
  const std::optional<absl::Duration> time = ParseTime(node.Scalar());
  if (!time) return Expected(node, name, "a time with its unit, such as 2ms, 10m or 30d");
  absl::Duration duration = *time;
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
  if (field->name() == "max_request_size" || field->name() == "max_run_memory") {
    const std::optional<uint64_t> size = ParseSize(node.Scalar());
    if (!size) return Expected(node, name, "a size, such as 64MB or 64MiB");
    access.SetInt64(&message, field, static_cast<int64_t>(*size));
  } else if (field->cpp_type() == FieldDescriptor::CPPTYPE_INT64) {
    int64_t number = 0;
    if (!absl::SimpleAtoi(node.Scalar(), &number))
      return Expected(node, name,
                      name == "shape" ? "whole numbers, with -1 for any size" : "a whole number");
    add ? access.AddInt64(&message, field, number) : access.SetInt64(&message, field, number);
  } else if (node.IsNull() && field->cpp_type() == FieldDescriptor::CPPTYPE_STRING && !add &&
             !field->containing_type()->options().map_entry()) {
    return absl::OkStatus();  // `key:` with nothing after it leaves the default
  } else if (!node.IsScalar()) {
    return Expected(node, name, "a single value");
  } else if (field->cpp_type() == FieldDescriptor::CPPTYPE_DOUBLE) {
    std::string_view text = node.Scalar();
    const double scale = absl::ConsumeSuffix(&text, "%") ? 100 : 1;
    double number = 0;
    if (!absl::SimpleAtod(text, &number) && !YAML::convert<double>::decode(node, number))
      return Expected(node, name, "a number");
    access.SetDouble(&message, field, number / scale);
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

// A section that turns something on by being there also takes true and false.
bool IsSwitch(const FieldDescriptor* field) {
  const google::protobuf::Descriptor* type = field->message_type();
  return type == v1::AutoRollbackConfig::descriptor() || type == v1::BatchingConfig::descriptor() ||
         type == v1::PadConfig::descriptor();
}

absl::Status ReadField(const YAML::Node& node, const FieldDescriptor* field, Message& message) {
  if (field->message_type() == v1::Value::descriptor()) return absl::OkStatus();  // as for a Sample
  if (bool on = false; IsSwitch(field) && YAML::convert<bool>::decode(node, on)) {
    const google::protobuf::Reflection& access = *message.GetReflection();
    if (field->message_type() == v1::AutoRollbackConfig::descriptor()) {
      google::protobuf::DynamicCastMessage<v1::AutoRollbackConfig>(
          access.MutableMessage(&message, field))
          ->set_enabled(on);
    } else if (on) {
      access.MutableMessage(&message, field);
    } else {
      access.ClearField(&message, field);
    }
    return absl::OkStatus();
  }
  if (field->message_type() == v1::Gate::descriptor() && node.IsSequence() && node.size() == 0)
    google::protobuf::DynamicCastMessage<v1::ModelConfig>(&message)->set_no_gates(true);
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

std::string NearestKey(const google::protobuf::Descriptor& type, const std::string& key,
                       const std::vector<std::string>& keys) {
  for (int i = 0; i < type.field_count(); ++i) {
    const google::protobuf::Descriptor* inner = type.field(i)->message_type();
    if (inner != nullptr && !type.field(i)->is_repeated() && inner->FindFieldByName(key) != nullptr)
      return absl::StrCat(" (did you mean it under '", type.field(i)->name(), "'?)");
  }
  return DidYouMean(key, keys);
}

absl::Status ReadMessage(const YAML::Node& node, std::string_view name, Message& message) {
  const google::protobuf::Descriptor& type = *message.GetDescriptor();
  if (&type == v1::Sample::descriptor()) return absl::OkStatus();  // needs the inputs' dtypes first
  // A kind's parents may stand for the kind, and a source's path for the source.
  if ((&type == v1::KindConfig::descriptor() && !node.IsMap()) ||
      (&type == v1::SourceConfig::descriptor() && node.IsScalar()))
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
        return At(key,
                  absl::InvalidArgumentError(absl::StrCat(
                      "unknown key ", Quote(key.Scalar()), NearestKey(type, key.Scalar(), keys),
                      "; the keys here are: ", QuoteList(keys, keys.size()))));
      });
}

absl::Status ReadAllValues(const YAML::Node& root, FileReader read_file, ModelConfig& config) {
  std::map<std::string, DType> dtypes;
  for (const DeclaredValue& input : config.declared.inputs) {
    if (input.dtype) dtypes[input.name] = *input.dtype;
  }
  for (const auto& [name, input] : config.inputs) {
    if (input.dtype) dtypes[input.rename.empty() ? name : input.rename] = *input.dtype;
  }
  for (size_t i = 0; i < config.samples.size(); ++i) {
    ABSL_ASSIGN_OR_RETURN(config.samples[i], ReadValues(Members(root["samples"])[i], "sample input",
                                                        dtypes, read_file));
  }
  for (size_t i = 0; i < config.gates.size(); ++i) {
    const YAML::Node gate = Members(root["gates"])[i];
    if (gate.IsMap() && gate["inputs"]) {
      ABSL_ASSIGN_OR_RETURN(config.gates[i].inputs,
                            ReadValues(gate["inputs"], "gate input", dtypes, read_file));
    }
    if (gate.IsMap() && gate["outputs"]) {
      ABSL_ASSIGN_OR_RETURN(config.gates[i].outputs,
                            ReadValues(gate["outputs"], "gate output", {}, read_file));
    }
  }
  return absl::OkStatus();
}

// Gives the line to an error whose first word is a key's dotted path.
absl::Status AtItsKey(const YAML::Node& root, const absl::Status& status) {
  const std::string_view message = status.message();
  YAML::Node node = root;
  for (const std::string_view key : absl::StrSplit(message.substr(0, message.find(' ')), '.')) {
    if (!node.IsMap() || !std::as_const(node)[std::string(key)]) return status;
    node.reset(std::as_const(node)[std::string(key)]);
  }
  return At(node, status);
}

// A word on what editors and web pages leave in a file, and YAML has no use for.
std::string HintAbout(std::string_view text, int line_number) {
  const std::vector<std::string_view> lines = absl::StrSplit(text, '\n');
  if (line_number < 0 || line_number >= std::ssize(lines)) return "";
  const std::string_view line = lines[line_number];
  const bool has_tab = absl::StrContains(line.substr(0, line.find_first_not_of(" \t")), '\t');
  return has_tab ? "; indent with spaces, not tabs" : "";
}

absl::StatusOr<ModelConfig> Parse(const std::string& lines, FileReader read_file,
                                  const ConfigBase& base) {
  try {
    std::vector<YAML::Node> documents = LoadDocuments(lines);
    if (documents.empty()) documents.emplace_back(YAML::NodeType::Null);
    if (documents.size() > 1)
      return At(documents[1], absl::InvalidArgumentError("a second YAML document starts here"));
    const YAML::Node& root = documents[0];
    v1::ModelConfig proto = base.settings;
    ABSL_RETURN_IF_ERROR(ReadMessage(root, "the config", proto));
    absl::StatusOr<ModelConfig> converted = FromProto(proto);
    ABSL_RETURN_IF_ERROR(AtItsKey(root, converted.status()));
    ModelConfig config = *std::move(converted);
    config.declared = base.declared;
    ABSL_RETURN_IF_ERROR(ReadAllValues(root, read_file, config));
    ABSL_RETURN_IF_ERROR(AtItsKey(root, Validate(config)));
    return config;
  } catch (const YAML::Exception& error) {
    return absl::InvalidArgumentError(absl::StrCat("line ", error.mark.line + 1,
                                                   ": not valid YAML: ", Printable(error.msg),
                                                   HintAbout(lines, error.mark.line)));
  }
}

}  // namespace

absl::StatusOr<ModelConfig> ParseConfigYaml(const std::string& text, FileReader read_file,
                                            const ConfigBase& base) {
  const std::string lines = WithPlainLineEnds(text);
  absl::StatusOr<ModelConfig> config = Parse(lines, read_file, base);
  const size_t odd_space = lines.find("\u00a0");
  if (config.ok() || odd_space == std::string::npos) return config;
  return absl::Status(config.status().code(),
                      absl::StrCat(config.status().message(), "; line ",
                                   std::ranges::count(lines.substr(0, odd_space), '\n') + 1,
                                   " has a no-break space, which YAML takes for a letter"));
}

}  // namespace torchd
