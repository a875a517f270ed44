#include "server/config/yaml_values.h"

#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

#include "core/base/text.h"
#include "core/format/array_file.h"
#include "core/format/array_json.h"
#include "server/config/yaml_nodes.h"

namespace torchd {
namespace {

// YAML aliases let a short file stand for a huge or endless tree.
constexpr size_t kMaxInlineSample = size_t{16} << 20U;

// A quoted scalar is a string; any other is typed by its text. Integers are decimal: 010 is ten.
PlainValue ScalarValue(const YAML::Node& node) {
  if (node.IsNull()) return {};
  if (node.Tag() == "!") return node.Scalar();
  if (int64_t number = 0; absl::SimpleAtoi(node.Scalar(), &number)) return number;
  if (double number = 0; YAML::convert<double>::decode(node, number)) return number;
  if (bool truth = false; node.Scalar().size() > 1 && YAML::convert<bool>::decode(node, truth))
    return truth;
  return node.Scalar();
}

absl::Status AppendJson(const YAML::Node& node, size_t depth, std::string& json) {
  if (depth > kMaxRank || json.size() > kMaxInlineSample)
    return InvalidArgument("it is too large or too deep to write inline; use a .npy file");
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

}  // namespace

absl::StatusOr<PlainValues> ReadValues(const YAML::Node& node, std::string_view role,
                                       const std::map<std::string, DType>& dtypes,
                                       FileReader read_file) {
  PlainValues values;
  const auto read = [&](const YAML::Node& key, const YAML::Node& given) -> absl::Status {
    std::optional<DType> dtype;
    if (dtypes.contains(key.Scalar())) dtype = dtypes.at(key.Scalar());
    absl::StatusOr<PlainValue> value = ReadSampleValue(given, dtype, read_file);
    ABSL_RETURN_IF_ERROR(
        At(key, Annotate(value.status(), absl::StrCat(role, " ", Quote(key.Scalar())))));
    values.push_back({key.Scalar(), *std::move(value)});
    return absl::OkStatus();
  };
  ABSL_RETURN_IF_ERROR(ForEachKey(node, absl::StrCat(role, "s"), read));
  return values;
}

}  // namespace torchd
