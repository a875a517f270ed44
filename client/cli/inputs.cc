#include "client/cli/inputs.h"

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "nlohmann/json.hpp"

#include "core/base/text.h"
#include "core/format/array_file.h"
#include "core/format/array_json.h"
#include "core/format/byte_source.h"
#include "proto/values.h"

namespace torchd::cli {
namespace {

using Json = nlohmann::ordered_json;

const v1::ValueInfo* FindInput(const v1::MethodInfo& method, const std::string& name) {
  const v1::ValueInfo* found = nullptr;
  for (const v1::ValueInfo& input : method.inputs()) {
    if (input.name() == name) return &input;
    if (found == nullptr && MatchesPattern(input.name(), name)) found = &input;
  }
  return found;
}

std::optional<DType> DTypeOf(const v1::ValueInfo* input) {
  if (input == nullptr) return std::nullopt;
  const absl::StatusOr<DType> dtype = FromProto(
      input->dtype() != v1::DTYPE_UNSPECIFIED ? input->dtype() : input->example().dtype());
  return dtype.ok() ? std::optional(*dtype) : std::nullopt;
}

// Text that is not a JSON scalar is a string.
PlainValue Scalar(const Json& json, const std::string& text) {
  if (json.is_null()) return {};
  if (json.is_boolean()) return json.get<bool>();
  if (text == "True" || text == "False") return text == "True";
  if (json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX) return json.get<double>();
  if (json.is_number_integer()) return json.get<int64_t>();
  if (json.is_number()) return json.get<double>();
  return json.is_string() ? json.get<std::string>() : text;
}

absl::StatusOr<Array> Tensor(const std::string& text, std::optional<DType> dtype) {
  if (!IsArrayFileName(text)) {
    if (text.starts_with('[') || text.starts_with('{') || Json::accept(text))
      return ArrayFromJson(text, dtype);
    if (std::error_code error; !std::filesystem::exists(text, error))
      return InvalidArgument(Quote(text), " is neither a .npy or .json file nor inline JSON");
  }
  ABSL_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(text));
  absl::StatusOr<Array> array = ArrayFromFileContents(bytes, dtype);
  if (!array.ok()) return Annotate(array.status(), Printable(text));
  return array;
}

absl::StatusOr<PlainValues> ParseInput(const std::string& name, const std::string& text,
                                       const v1::MethodInfo& method) {
  const v1::ValueInfo* input = FindInput(method, name);
  const Json json = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  const auto is_member = [&](const v1::ValueInfo& other) {
    return MatchesMemberOf(other.name(), name);
  };
  if (input == nullptr && json.is_structured() && std::ranges::any_of(method.inputs(), is_member)) {
    if (json.empty()) return PlainValues{{name + ".*"}};
    PlainValues members;
    for (const auto& [key, value] : json.items()) {
      ABSL_ASSIGN_OR_RETURN(const PlainValues member,
                            ParseInput(absl::StrCat(name, ".", key), value.dump(), method));
      members.insert(members.end(), member.begin(), member.end());
    }
    return members;
  }
  const v1::ValueType type = input != nullptr ? input->type() : v1::VALUE_TYPE_TENSOR;
  if (type == v1::VALUE_TYPE_STRING && !json.is_string() &&
      !(json.is_null() && input->optional())) {
    return PlainValues{{name, text}};
  }
  const bool looks_like_tensor = json.is_structured() || IsArrayFileName(text);
  if (json.is_null() || (type != v1::VALUE_TYPE_TENSOR && !looks_like_tensor))
    return PlainValues{{name, Scalar(json, text)}};
  absl::StatusOr<Array> array = Tensor(text, DTypeOf(input));
  if (!array.ok()) return Annotate(array.status(), absl::StrCat("input ", Quote(name)));
  return PlainValues{{name, *std::move(array)}};
}

bool IsListOfStrings(const v1::MethodInfo& method, const std::string& name) {
  const v1::ValueInfo* const member = FindInput(method, name + ".0");
  return FindInput(method, name) == nullptr && member != nullptr &&
         member->type() == v1::VALUE_TYPE_STRING;
}

// `text` is one member, or several as a JSON list. An image is given by its file's name.
absl::Status AddMembers(const std::string& name, const std::string& text, bool are_images,
                        size_t& count, PlainValues& values) {
  const Json json = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  const bool is_list = json.is_array() && std::ranges::all_of(json, &Json::is_string);
  if (is_list && json.empty()) values.push_back({name + ".*"});
  for (const std::string& member :
       is_list ? json.get<std::vector<std::string>>() : std::vector{text}) {
    NamedPlainValue& value = values.emplace_back(absl::StrCat(name, ".", count++), member);
    if (!are_images || absl::StrContains(member, "://")) continue;
    ABSL_ASSIGN_OR_RETURN(std::string bytes, ReadFile(member));
    value.value = AsByteArray(std::move(bytes));
  }
  return absl::OkStatus();
}

}  // namespace

v1::MethodInfo MethodFor(const v1::GetModelResponse& model, const std::string& method,
                         std::span<const std::string> assignments) {
  const auto has = [&](std::string_view input) {
    return std::ranges::any_of(assignments, [&](const std::string& assignment) {
      return assignment.starts_with(absl::StrCat(input, "="));
    });
  };
  const auto suits = [&](const v1::MethodInfo& candidate) {
    if (!method.empty()) return candidate.name() == method;
    return std::ranges::all_of(std::array{"text", "image", "query"}, [&](const std::string& name) {
      return !has(name) || FindInput(candidate, name) != nullptr ||
             FindInput(candidate, name + ".0") != nullptr;
    });
  };
  const auto found = std::ranges::find_if(model.methods(), suits);
  if (found != model.methods().end()) return *found;
  return method.empty() && !model.methods().empty() ? model.methods(0) : v1::MethodInfo();
}

absl::StatusOr<PlainValues> ParseInputs(std::span<const std::string> assignments,
                                        const v1::MethodInfo& method) {
  PlainValues values;
  std::map<std::string, size_t> counts;
  const bool is_task = method.name() == "embed" || method.name() == "classify";
  for (const std::string& assignment : assignments) {
    const std::string name = assignment.substr(0, assignment.find('='));
    const std::string text = assignment.substr(name.size() + 1);
    const bool is_image = is_task && name == "image";
    // The daemon says why the model takes no texts or images.
    const bool is_unknown = (name == "text" || name == "image" || name == "query") &&
                            FindInput(method, name) == nullptr &&
                            FindInput(method, name + ".0") == nullptr;
    if (is_unknown || IsListOfStrings(method, name)) {
      ABSL_RETURN_IF_ERROR(AddMembers(name, text, is_image, counts[name], values));
      continue;
    }
    ABSL_ASSIGN_OR_RETURN(const PlainValues parsed, ParseInput(name, text, method));
    values.insert(values.end(), parsed.begin(), parsed.end());
  }
  // Protobuf would refuse the whole message, and not say why.
  for (const NamedPlainValue& value : values) {
    if (const auto* text = std::get_if<std::string>(&value.value);
        text != nullptr && !IsUtf8(*text))
      return InvalidArgument("input ", Quote(value.name), " is not valid UTF-8");
  }
  return values;
}

}  // namespace torchd::cli
