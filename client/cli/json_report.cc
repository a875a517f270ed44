#include "client/cli/json_report.h"

#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "google/protobuf/json/json.h"
#include "nlohmann/json.hpp"

#include "core/format/array_json.h"
#include "proto/values.h"

namespace torchd::cli {
namespace {

std::string JsonString(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', /*ensure_ascii=*/true,
                                   nlohmann::json::error_handler_t::replace);
}

}  // namespace

std::string ScalarAsJson(const PlainValue& value) {
  if (const auto* number = std::get_if<int64_t>(&value)) return absl::StrCat(*number);
  if (const auto* number = std::get_if<double>(&value)) return NumberAsJson(*number);
  if (const auto* truth = std::get_if<bool>(&value)) return *truth ? "true" : "false";
  if (const auto* text = std::get_if<std::string>(&value)) return JsonString(*text);
  return "null";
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
  const auto list = [](const std::vector<v1::FileInfo>& files) {
    return absl::StrJoin(files, ",", [](std::string* out, const v1::FileInfo& each) {
      out->append(absl::StripAsciiWhitespace(AsJson(each).value_or("")));
    });
  };
  return absl::StrFormat(R"({"version":%s,"file":%s,"shards":[%s],"assets":[%s]})"
                         "\n",
                         absl::StripAsciiWhitespace(version), absl::StripAsciiWhitespace(file),
                         list(pulled.shards), list(pulled.assets));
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
