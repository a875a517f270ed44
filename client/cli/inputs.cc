#include "client/cli/inputs.h"

#include <algorithm>
#include <optional>
#include <utility>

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

}  // namespace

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

}  // namespace torchd::cli
