#include "client/cli/report.h"

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "google/protobuf/json/json.h"
#include "nlohmann/json.hpp"

#include "client/cli/table.h"
#include "core/format/array_json.h"
#include "core/format/text.h"
#include "proto/values.h"

namespace torchd::cli {
namespace {

constexpr size_t kElementsShown = 12;
constexpr size_t kMetadataShown = 60;

// "MODEL_STATE_SERVING" -> "serving"
std::string Word(std::string_view enum_name) {
  return absl::AsciiStrToLower(enum_name.substr(enum_name.rfind('_') + 1));
}

std::string StateOf(const v1::ModelInfo& model) {
  return absl::StrCat(Word(v1::ModelState_Name(model.state())), model.held() ? ", held" : "");
}

std::string Created(const v1::VersionInfo& version) {
  return absl::FormatTime("%Y-%m-%d %H:%M:%S", absl::FromUnixSeconds(version.created().seconds()),
                          absl::LocalTimeZone());
}

const v1::FileInfo& WeightsFile(const v1::VersionInfo& version) {
  return version.checkpoint().empty() ? version.module() : version.checkpoint(0);
}

std::vector<std::string> MetadataOf(const v1::VersionInfo& version) {
  std::vector<std::string> items;
  for (const auto& [key, value] : std::map(version.metadata().begin(), version.metadata().end())) {
    items.push_back(absl::StrCat(key, "=", value));
  }
  return items;
}

std::string Shortened(std::string text, size_t size) {
  if (text.size() <= size) return text;
  while (size > 0 && (static_cast<unsigned char>(text[size]) & 0xc0U) == 0x80) --size;
  return text.substr(0, size) + "...";
}

std::string NameOf(v1::DType dtype) {
  return std::string(v1::DType_Name(dtype).substr(std::string_view("DTYPE_").size()));
}

std::string TypeOf(const v1::TensorType& type) {
  return NameOf(type.dtype()) + Describe(type.shape());
}

std::string WithKind(std::string type, std::string_view kind) {
  if (!kind.empty()) absl::StrAppend(&type, " of kind ", kind);
  return type;
}

std::string TypeOf(const v1::ValueInfo& value) {
  std::string text = value.dtype() != v1::DTYPE_UNSPECIFIED
                         ? NameOf(value.dtype())
                         : Word(v1::ValueType_Name(value.type()));
  if (!value.shape().empty()) text += Describe(value.shape());
  text = WithKind(std::move(text), value.kind());
  if (value.has_example() && (value.shape().empty() || value.dtype() == v1::DTYPE_UNSPECIFIED))
    absl::StrAppend(&text, ", such as ", TypeOf(value.example()));
  return text;
}

std::string JsonString(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::string ScalarAsJson(const PlainValue& value) {
  if (const auto* number = std::get_if<int64_t>(&value)) return absl::StrCat(*number);
  if (const auto* number = std::get_if<double>(&value)) return NumberAsJson(*number);
  if (const auto* truth = std::get_if<bool>(&value)) return *truth ? "true" : "false";
  if (const auto* text = std::get_if<std::string>(&value)) return JsonString(*text);
  return "null";
}

std::string FirstElements(Array array) {
  array.data.resize(std::min(array.data.size(), (kElementsShown + 1) * sizeof(double)));
  std::vector<std::string> elements = ElementsAsJson(array);
  if (elements.size() > kElementsShown) {
    elements.resize(kElementsShown);
    elements.emplace_back("... (--json prints all)");
  }
  return absl::StrJoin(elements, " ");
}

}  // namespace

std::string ForPeople(const v1::ListModelsResponse& reply) {
  std::vector<Row> rows = {{"MODEL", "STATE", "VERSION"}};
  for (const v1::ModelInfo& model : reply.models()) {
    rows.push_back({model.name(), StateOf(model),
                    model.current_version() != 0 ? absl::StrCat(model.current_version()) : "-",
                    absl::StrReplaceAll(model.problem(), {{":\n  ", ": "}, {"\n  ", "; "}})});
    if (!model.problem().empty() && rows[0].size() < rows.back().size())
      rows[0].emplace_back("PROBLEM");
  }
  return FormatTable(rows);
}

std::string ForPeople(const v1::ListVersionsResponse& reply) {
  std::vector<Row> rows = {{"VERSION", "STATE", "CREATED", "FROM", "SIZE", "DIGEST", "METADATA"}};
  for (const v1::VersionInfo& version : reply.versions()) {
    std::vector<std::string> metadata = MetadataOf(version);
    std::erase(metadata, "format=pt");
    rows.push_back({absl::StrCat(version.version()), Word(v1::VersionState_Name(version.state())),
                    Created(version), version.origin(), HumanBytes(WeightsFile(version).size()),
                    version.digest().substr(0, 12),
                    Shortened(absl::StrJoin(metadata, " "), kMetadataShown)});
  }
  return FormatTable(rows) +
         (reply.model().held() ? "The model is held: changed files are only staged.\n" : "");
}

std::string ForPeople(const v1::GetModelResponse& reply) {
  std::vector<Row> rows = {{"model", reply.model().name()}, {"state", StateOf(reply.model())}};
  if (!reply.model().problem().empty()) {
    for (std::string label = "problem";
         const std::string_view line : absl::StrSplit(reply.model().problem(), '\n')) {
      rows.push_back({std::exchange(label, ""), std::string(line)});
    }
  }
  if (!reply.has_version()) return FormatTable(rows);
  const v1::VersionInfo& version = reply.version();
  const auto file = [](const v1::FileInfo& info) {
    return absl::StrCat(info.name(), ", ", HumanBytes(info.size()));
  };
  rows.push_back({"version", absl::StrFormat("%d (%s), from %s at %s", version.version(),
                                             Word(v1::VersionState_Name(version.state())),
                                             version.origin(), Created(version))});
  rows.push_back({"module", absl::StrCat(file(version.module()), ", ", version.module_kind())});
  rows.push_back(
      {"weights", version.checkpoint().empty() ? "the module's own" : file(WeightsFile(version))});
  rows.push_back({"digest", version.digest()});
  for (const std::string& item : MetadataOf(version)) rows.push_back({"metadata", item});
  for (const std::string& note : version.notes()) rows.push_back({"note", note});
  for (const std::string& warning : reply.warnings()) rows.push_back({"warning", warning});
  if (!reply.kinds().empty()) rows.push_back({"kinds", absl::StrJoin(reply.kinds(), ", ")});
  if (!reply.methods().empty()) {
    rows.push_back({"device", reply.device()});

    rows.push_back({"batching", reply.max_batch_size() > 0
                                    ? absl::StrCat("up to ", reply.max_batch_size(), " rows")
                                    : "off"});
  }
  std::string text = FormatTable(rows);
  for (const v1::MethodInfo& method : reply.methods()) {
    rows.clear();
    for (const v1::ValueInfo& value : method.inputs()) {
      rows.push_back(
          {"  input", value.name(), TypeOf(value) + (value.optional() ? " (optional)" : "")});
    }
    for (const v1::ValueInfo& value : method.outputs()) {
      const bool may_be_absent = value.optional() && !absl::StrContains(value.name(), '*');
      rows.push_back(
          {"  output", value.name(), TypeOf(value) + (may_be_absent ? " (optional)" : "")});
    }
    if (!method.problem().empty()) rows = {{"  cannot be called:", method.problem()}};
    absl::StrAppend(&text, "\n", Printable(method.name()), "\n", FormatTable(rows));
  }
  return text;
}

std::string ForPeople(const v1::InspectModuleResponse& reply) {
  std::vector<Row> tree = {{"MODULE", "TYPE"}};
  for (const v1::InspectModuleResponse::Part& part : reply.tree()) {
    const std::string_view path = part.path();
    const std::string indent(2 * (std::ranges::count(path, '.') + 1), ' ');
    tree.push_back({path.empty() ? absl::StrCat("version ", reply.version().version())
                                 : absl::StrCat(indent, path.substr(path.rfind('.') + 1)),
                    std::string(part.type())});
  }
  std::vector<Row> tensors = {{"TENSOR", "TYPE", "ROLE"}};
  for (const v1::InspectModuleResponse::StateTensor& tensor : reply.tensors()) {
    tensors.push_back({std::string(tensor.name()), WithKind(TypeOf(tensor.type()), tensor.kind()),
                       absl::StrCat(tensor.is_parameter() ? "parameter" : "buffer",
                                    tensor.tied_to().empty() ? "" : ", tied to ",
                                    absl::StrJoin(tensor.tied_to(), ", "))});
  }
  std::string text = FormatTable(tree);
  if (!reply.tensors().empty()) absl::StrAppend(&text, "\n", FormatTable(tensors));
  for (const v1::InspectModuleResponse::Method& method : reply.methods()) {
    absl::StrAppend(&text, "\n", Printable(method.schema()), "\n");
    for (const std::string_view line : absl::StrSplit(method.graph(), '\n', absl::SkipEmpty()))
      absl::StrAppend(&text, "  ", Printable(line), "\n");
  }
  return text;
}

std::string ForPeople(const client::Pulled& pulled) {
  return absl::StrFormat("wrote version %d to %s (%s)\n", pulled.version.version(),
                         pulled.file.name(), HumanBytes(pulled.file.size()));
}

std::string ForPeople(const v1::Change& change, std::string_view command) {
  std::string text = Printable(change.model()) + ": ";
  if (change.replayed()) {
    absl::StrAppend(&text, "this request was already carried out, with version ", change.version());
  } else if (command == "unload") {
    text += "unloaded";
  } else if (change.staged()) {
    absl::StrAppend(&text, "version ", change.version(),
                    " is staged, because the model is held; `resume` activates it");
  } else {
    absl::StrAppend(&text, "version ", change.version(), " is serving");
    if (change.previous_version() != 0 && change.previous_version() != change.version()) {
      absl::StrAppend(&text, " (was ", change.previous_version(), ")");
    }
    if (command == "rollback") text += "; held until the next push, activate or resume";
  }
  for (const std::string& note : change.notes()) absl::StrAppend(&text, "\n  ", Printable(note));
  return text + "\n";
}

absl::StatusOr<std::string> ForPeople(const v1::PredictResponse& reply) {
  std::vector<Row> rows;
  for (const v1::Value& output : reply.outputs()) {
    ABSL_ASSIGN_OR_RETURN(const NamedPlainValue plain, FromProto(output));
    const auto* array = std::get_if<Array>(&plain.value);
    rows.push_back(array != nullptr ? Row{plain.name, WithKind(Describe(array->type), plain.kind),
                                          FirstElements(*array)}
                                    : Row{plain.name, "", ScalarAsJson(plain.value)});
  }
  return absl::StrCat(Printable(reply.model()), " version ", reply.version(), "\n",
                      FormatTable(rows));
}

absl::StatusOr<std::string> AsJson(const google::protobuf::Message& reply) {
  google::protobuf::json::PrintOptions options;
  options.always_print_fields_with_no_presence = true;
  options.preserve_proto_field_names = true;
  options.unquote_int64_if_possible = true;
  std::string json;
  ABSL_RETURN_IF_ERROR(google::protobuf::json::MessageToJsonString(reply, &json, options));
  return json + "\n";
}

absl::StatusOr<std::string> AsJson(const client::Pulled& pulled) {
  ABSL_ASSIGN_OR_RETURN(const std::string version, AsJson(pulled.version));
  ABSL_ASSIGN_OR_RETURN(const std::string file, AsJson(pulled.file));
  return absl::StrFormat(R"({"version":%s,"file":%s})"
                         "\n",
                         absl::StripAsciiWhitespace(version), absl::StripAsciiWhitespace(file));
}

absl::StatusOr<std::string> AsJson(const v1::PredictResponse& reply) {
  std::vector<std::string> outputs;
  for (const v1::Value& output : reply.outputs()) {
    ABSL_ASSIGN_OR_RETURN(const NamedPlainValue plain, FromProto(output));
    const auto* array = std::get_if<Array>(&plain.value);
    outputs.push_back(
        JsonString(plain.name) + ":" +
        (array != nullptr
             ? absl::StrFormat(
                   R"({"dtype":"%s","shape":%s,%s"data":[%s]})", Name(array->type.dtype),
                   Describe(array->type.shape),
                   plain.kind.empty() ? "" : R"("kind":)" + JsonString(plain.kind) + ",",
                   absl::StrJoin(ElementsAsJson(*array), ","))
             : absl::StrFormat(R"({"value":%s})", ScalarAsJson(plain.value))));
  }
  return absl::StrFormat(R"({"model":%s,"version":%d,"outputs":{%s}})"
                         "\n",
                         JsonString(reply.model()), reply.version(), absl::StrJoin(outputs, ","));
}

std::string ErrorAsJson(const absl::Status& error) {
  return absl::StrFormat(R"({"error":%s,"code":"%s"})"
                         "\n",
                         JsonString(error.message()), absl::StatusCodeToString(error.code()));
}

}  // namespace torchd::cli
