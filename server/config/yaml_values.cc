#include "server/config/yaml_values.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "re2/re2.h"

#include "core/base/json.h"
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

// A tensor's elements can be written as words too.
bool AreTexts(const std::vector<std::string>& members) {
  return std::ranges::any_of(members, [](const std::string& text) {
    return text != "NaN" && text != "Infinity" && text != "-Infinity";
  });
}

// The members of a list of texts, given inline or in a JSON file. Empty for any other value.
absl::StatusOr<std::vector<std::string>> TextsIn(const YAML::Node& node, FileReader read_file) {
  std::vector<std::string> texts;
  if (node.IsScalar() && node.Scalar().ends_with(".json")) {
    ABSL_ASSIGN_OR_RETURN(const std::string bytes, read_file(node.Scalar()));
    static constexpr LazyRE2 kStart = {R"(^\x{FEFF}?\s*\[\s*")"};
    if (!RE2::PartialMatch(bytes, *kStart)) return texts;
    const absl::StatusOr<nlohmann::json> json = ParseJson(bytes);
    ABSL_RETURN_IF_ERROR(Annotate(json.status(), Printable(node.Scalar())));
    if (std::ranges::all_of(*json, &nlohmann::json::is_string)) json->get_to(texts);
  } else if (node.IsSequence()) {
    for (const YAML::Node& member : node) {
      if (!member.IsScalar() || !std::holds_alternative<std::string>(ScalarValue(member)))
        return std::vector<std::string>();
      texts.push_back(member.Scalar());
    }
  }
  return AreTexts(texts) ? texts : std::vector<std::string>();
}

// Under the key `image`, the name of an image's file stands for its bytes.
absl::StatusOr<PlainValue> TextOrImage(const std::string& key, const std::string& text,
                                       FileReader read_file) {
  if (key != "image" || !IsImageFileName(text)) return text;
  ABSL_ASSIGN_OR_RETURN(std::string bytes, read_file(text));
  return AsByteArray(std::move(bytes));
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

// A list of texts or images becomes a value for each member.
absl::Status AddValues(const std::string& key, const YAML::Node& node, std::optional<DType> dtype,
                       FileReader read_file, PlainValues& values) {
  std::map<std::string, std::string> files;  // so that each is read once
  const auto read_once = [&](const std::string& name) -> absl::StatusOr<std::string> {
    if (!files.contains(name)) {
      ABSL_ASSIGN_OR_RETURN(files[name], read_file(name));
    }
    return files[name];
  };
  std::vector<std::string> texts;
  if (!dtype) {
    ABSL_ASSIGN_OR_RETURN(texts, TextsIn(node, read_once));
  }
  for (size_t i = 0; i < texts.size(); ++i) {
    ABSL_ASSIGN_OR_RETURN(PlainValue value, TextOrImage(key, texts[i], read_file));
    values.push_back({absl::StrCat(key, ".", i), std::move(value)});
  }
  if (!texts.empty()) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(PlainValue value, ReadSampleValue(node, dtype, read_once));
  if (const auto* text = std::get_if<std::string>(&value)) {
    ABSL_ASSIGN_OR_RETURN(value, TextOrImage(key, *text, read_file));
  }
  values.push_back({key, std::move(value)});
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<PlainValues> ReadValues(const YAML::Node& node, std::string_view role,
                                       const std::map<std::string, DType>& dtypes,
                                       FileReader read_file) {
  PlainValues values;
  const auto read = [&](const YAML::Node& key, const YAML::Node& given) -> absl::Status {
    std::optional<DType> dtype;
    if (dtypes.contains(key.Scalar())) dtype = dtypes.at(key.Scalar());
    return At(key, Annotate(AddValues(key.Scalar(), given, dtype, read_file, values),
                            absl::StrCat(role, " ", Quote(key.Scalar()))));
  };
  ABSL_RETURN_IF_ERROR(ForEachKey(node, absl::StrCat(role, "s"), read));
  return values;
}

}  // namespace torchd
