#include "client/cli/report.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

#include "client/cli/json_report.h"
#include "client/cli/words.h"
#include "core/base/text.h"
#include "core/format/array_json.h"
#include "proto/values.h"

namespace torchd::cli {
namespace {

constexpr size_t kElementsShown = 12;
constexpr size_t kMetadataShown = 60;

std::string StateOf(const v1::ModelInfo& model) {
  return absl::StrCat(Word(v1::ModelState_Name(model.state())), model.held() ? ", held" : "",
                      model.has_canary() ? ", with a canary" : "",
                      model.has_shadow() ? ", with a shadow" : "");
}

std::string StateOf(const v1::VersionInfo& version, const v1::ModelInfo& model) {
  std::string state = Word(v1::VersionState_Name(version.state()));
  if (version.state() == v1::VERSION_STATE_CANARY)
    absl::StrAppend(&state, " ", model.canary().percent(), "%");
  if (version.state() == v1::VERSION_STATE_SHADOW)
    absl::StrAppend(&state, " ", model.shadow().percent(), "%");
  return state + (version.on_trial() ? ", on trial" : "");
}

int64_t WeightsSize(const v1::VersionInfo& version) {
  int64_t size = version.checkpoint().empty() ? version.module().size() : 0;
  for (const v1::FileInfo& file : version.checkpoint()) size += file.size();
  return size;
}

std::vector<std::string> MetadataOf(const v1::VersionInfo& version) {
  std::vector<std::string> items;
  for (const auto& [key, value] : std::map(version.metadata().begin(), version.metadata().end())) {
    items.push_back(absl::StrCat(key, "=", value));
  }
  return items;
}

using cli::TypeOf;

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
    std::string problem = OnOneLine(model.problem());
    for (const std::string_view checkpoint : model.passed_over())
      absl::StrAppend(&problem, problem.empty() ? "" : "; ", "passed over ", checkpoint);
    rows.push_back({model.name(), StateOf(model),
                    model.current_version() != 0 ? absl::StrCat(model.current_version()) : "-",
                    problem});
    if (!problem.empty() && rows[0].size() < rows.back().size()) rows[0].emplace_back("PROBLEM");
  }
  return FormatTable(rows);
}

std::string ForPeople(const v1::ListVersionsResponse& reply) {
  std::vector<Row> rows = {{"VERSION", "STATE", "CREATED", "FROM", "SIZE", "ADDS", "DIGEST", "BASE",
                            "LABELS", "MESSAGE", "METADATA"}};
  for (const v1::VersionInfo& version : reply.versions()) {
    std::vector<std::string> metadata = MetadataOf(version);
    std::erase_if(metadata, [](const std::string& item) {
      return item == "format=pt" || item.starts_with("__r__=");
    });
    rows.push_back(
        {absl::StrCat(version.version()), StateOf(version, reply.model()),
         LocalTime(version.created()), version.origin(), HumanBytes(WeightsSize(version)),
         HumanBytes(version.added_bytes()), version.digest().substr(0, 12),
         version.base_version() != 0 ? absl::StrCat(version.base_version()) : "",
         absl::StrJoin(version.labels(), ","), Shortened(version.message(), kMetadataShown),
         Shortened(absl::StrJoin(metadata, " "), kMetadataShown)});
  }
  for (const int column : {9, 8, 7}) {
    if (std::all_of(rows.begin() + 1, rows.end(),
                    [&](const Row& row) { return row[column].empty(); })) {
      for (Row& row : rows) row.erase(row.begin() + column);
    }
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
                                             StateOf(version, reply.model()), version.origin(),
                                             LocalTime(version.created()))});
  rows.push_back({"module", absl::StrCat(file(version.module()), ", ", version.module_kind())});
  if (version.checkpoint().empty()) rows.push_back({"weights", "the module's own"});
  for (const v1::FileInfo& part : version.checkpoint()) rows.push_back({"weights", file(part)});
  if (!version.assets().empty())
    rows.push_back({"assets", absl::StrJoin(NamesOf(version.assets(), &v1::FileInfo::name), ", ")});
  rows.push_back({"digest", version.digest()});
  if (!version.labels().empty()) rows.push_back({"labels", absl::StrJoin(version.labels(), ", ")});
  if (!version.message().empty()) rows.push_back({"message", version.message()});
  for (const std::string& item : MetadataOf(version)) rows.push_back({"metadata", item});
  for (const std::string& note : version.notes()) rows.push_back({"note", note});
  for (const std::string& warning : reply.warnings()) rows.push_back({"warning", warning});
  if (!reply.kinds().empty()) rows.push_back({"kinds", absl::StrJoin(reply.kinds(), ", ")});
  if (!reply.methods().empty()) {
    rows.push_back({"device", reply.device()});
    rows.push_back({"optimized", reply.optimization()});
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
  int64_t size = pulled.file.size();
  std::vector<v1::FileInfo> others = pulled.shards;
  others.insert(others.end(), pulled.assets.begin(), pulled.assets.end());
  for (const v1::FileInfo& other : others) size += other.size();
  return absl::StrFormat(
      "wrote version %d to %s%s (%s)\n", pulled.version.version(), pulled.file.name(),
      others.empty() ? "" : " and " + Counted(std::ssize(others), "other file"), HumanBytes(size));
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

std::string ForPeople(const v1::GetMemoryResponse& memory) {
  std::vector<Row> rows = {{"PART", "SIZE", "HELD BY"}};
  const auto add = [&](const std::string& part, int64_t bytes, const std::string& holders = "") {
    rows.push_back({part, (bytes < 0 ? "-" : "") + HumanBytes(std::abs(bytes)), holders});
  };
  add("weights", memory.weight_bytes(),
      memory.shared_bytes() > 0
          ? absl::StrCat("(sharing saves ", HumanBytes(memory.shared_bytes()), ")")
          : "");
  int64_t streams = 0;
  for (const v1::GetMemoryResponse::Version& version : memory.versions()) {
    std::vector<std::string> holders(version.held_by().begin(), version.held_by().end());
    for (std::string& holder : holders) {
      if (holder == "streams") holder = Counted(version.open_streams(), "stream");
    }
    add(absl::StrCat("  ", version.model(), " version ", version.version(),
                     version.device() == "cpu" ? "" : absl::StrCat(", on ", version.device())),
        version.added_bytes(), absl::StrJoin(holders, ", "));
    if (const int64_t shared = version.weight_bytes() - version.added_bytes(); shared > 0)
      absl::StrAppend(&rows.back().back(), " (and ", HumanBytes(shared), " shared)");
    streams += version.open_streams();
  }
  add("pools", memory.pool_bytes());
  add("streams", memory.stream_bytes(), streams > 0 ? Counted(streams, "stream") : "");
  add("uploads", memory.upload_bytes(),
      memory.open_uploads() > 0 ? Counted(memory.open_uploads(), "upload") : "");
  add("other tensors", memory.other_tensor_bytes());
  add("program", memory.program_bytes());
  add("allocator slack", memory.slack_bytes());
  add("unexplained", memory.unexplained_bytes());
  add("resident", memory.resident_bytes());
  return FormatTable(rows);
}

}  // namespace torchd::cli
