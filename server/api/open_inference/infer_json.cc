#include "server/api/open_inference/infer_json.h"

#include <algorithm>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "nlohmann/json.hpp"

#include "core/base/json.h"
#include "core/base/text.h"
#include "core/format/array_json.h"
#include "core/tensor/convert.h"
#include "proto/datatypes.h"
#include "server/api/open_inference/outline.h"

namespace torchd {
namespace {

using Json = nlohmann::json;

// A missing member reads as null, because some clients write null for one that they do not set.
const Json& Member(const Json& object, const char* key) {
  static const Json none;
  const auto found = object.find(key);
  return found != object.end() ? *found : none;
}

absl::Status MustBe(std::string_view key, std::string_view what) {
  return InvalidArgument(Quote(key), " must be ", what);
}

absl::StatusOr<oip::Parameters> ParametersIn(const Json& object) {
  const Json& given = Member(object, "parameters");
  if (!given.is_null() && !given.is_object()) return MustBe("parameters", "an object");
  oip::Parameters parameters;
  for (const auto& [name, value] : given.items()) {
    if (value.is_null()) continue;
    oip::Parameter& parameter = parameters.emplace_back(name, 0.0).second;
    if (value.is_boolean()) parameter = value.get<bool>();
    if (value.is_number_float()) parameter = value.get<double>();
    if (value.is_number_integer()) parameter = value.get<int64_t>();
    if (value.is_number_unsigned() && value.get<uint64_t>() > INT64_MAX)
      parameter = int64_t{INT64_MAX};
    if (value.is_string()) parameter = value.get<std::string>();
  }
  return parameters;
}

absl::StatusOr<bool> FlagIn(const Json& object, const char* name, bool otherwise) {
  const Json& flag = Member(Member(object, "parameters"), name);
  if (flag.is_null()) return otherwise;
  if (!flag.is_boolean()) return MustBe(name, "true or false");
  return flag.get<bool>();
}

absl::Status CollectStrings(const Json& data, oip::Tensor& tensor) {
  if (data.is_string()) {
    tensor.strings.push_back(data.get<std::string>());
    return absl::OkStatus();
  }
  if (!data.is_array()) return MustBe("data", "strings, as the datatype is BYTES");
  for (const Json& member : data) ABSL_RETURN_IF_ERROR(CollectStrings(member, tensor));
  return absl::OkStatus();
}

absl::Status FillFromData(const Json& data, const RequestOutline& outline, oip::Tensor& tensor) {
  const Json& index = Member(data, "apart");
  const bool is_apart = index.is_number_unsigned() && index < outline.data.size();
  const std::string own_text = is_apart ? "" : data.dump();
  const RequestOutline::Data list =
      is_apart ? outline.data[index.get<size_t>()] : RequestOutline::Data{own_text};
  if (tensor.dtype) {
    ABSL_ASSIGN_OR_RETURN(const Array array,
                          ArrayFromLists(list.text, {*tensor.dtype, tensor.shape}));
    return oip::Fill(array.data, tensor);
  }
  if (list.values > kMaxTreeValues) return MustBe("data", "as many strings as the shape says");
  ABSL_ASSIGN_OR_RETURN(const Json strings, ParseJson(list.text));
  ABSL_RETURN_IF_ERROR(CollectStrings(strings, tensor));
  return oip::CheckCount(tensor, tensor.strings.size());
}

// Takes the input's bytes, if it has any, from the front of `binary`.
absl::Status DecodeInput(const Json& input, const RequestOutline& outline, std::string_view& binary,
                         oip::InferCall& call) {
  const Json& datatype = Member(input, "datatype");
  const Json& shape = Member(input, "shape");
  if (!datatype.is_string()) return MustBe("datatype", R"(a string, such as "FP32")");
  if (!shape.is_array() || !std::ranges::all_of(shape, &Json::is_number_integer))
    return MustBe("shape", "a list of whole numbers");
  ABSL_ASSIGN_OR_RETURN(const oip::Parameters parameters, ParametersIn(input));
  ABSL_RETURN_IF_ERROR(oip::InferCall::CheckTensorParameters(parameters));
  ABSL_ASSIGN_OR_RETURN(oip::Tensor tensor,
                        oip::StartTensor(input["name"].get<std::string>(),
                                         datatype.get<std::string>(), shape.get<Shape>()));
  const Json& data = Member(input, "data");
  const Json& size = Member(Member(input, "parameters"), "binary_data_size");
  if (data.is_null() == size.is_null())
    return InvalidArgument("it needs 'data' or the parameter 'binary_data_size', not both");
  if (size.is_null()) {
    ABSL_RETURN_IF_ERROR(FillFromData(data, outline, tensor));
  } else if (size.is_number_unsigned() && size.get<uint64_t>() <= binary.size()) {
    ABSL_RETURN_IF_ERROR(oip::Fill(binary.substr(0, size.get<size_t>()), tensor));
    binary.remove_prefix(size.get<size_t>());
  } else {
    return MustBe(
        "binary_data_size",
        absl::StrCat("at most the ", binary.size(), " bytes that are left after the JSON, ",
                     "whose length Inference-Header-Content-Length gives"));
  }
  return call.AddInput(std::move(tensor), parameters);
}

absl::Status ForEachNamed(const Json& request, const char* key, std::string_view what,
                          absl::FunctionRef<absl::Status(const Json&)> decode) {
  const Json& list = Member(request, key);
  const auto is_named = [](const Json& item) { return Member(item, "name").is_string(); };
  if ((!list.is_null() && !list.is_array()) || !std::ranges::all_of(list, is_named))
    return MustBe(key, "a list of objects, each with a 'name'");
  for (const Json& item : list) {
    if (const absl::Status decoded = decode(item); !decoded.ok())
      return Annotate(decoded, absl::StrCat(what, " ", Quote(item["name"].get<std::string>())));
  }
  return absl::OkStatus();
}

void AppendData(const oip::Tensor& tensor, std::string& json) {
  if (tensor.dtype) {
    AppendAsJson(*tensor.dtype, BytesOf(tensor.numbers), json);
    return;
  }
  const auto format = [](std::string* out, const std::string& text) { *out += JsonString(text); };
  absl::StrAppend(&json, "[", absl::StrJoin(tensor.strings, ",", format), "]");
}

}  // namespace

absl::Status DecodeInfer(const HttpRequest& request, oip::InferCall& call, ReplyForm& form) {
  const std::string_view body = request.body;
  size_t length = body.size();
  if (const std::string_view header = request.Header(kJsonLengthHeader);
      !header.empty() &&
      (!absl::SimpleAtoi(header, &length) || length == 0 || length > body.size())) {
    return MustBe("Inference-Header-Content-Length",
                  absl::StrCat("the JSON's length, from 1 to the body's ", body.size(), " bytes"));
  }
  ABSL_ASSIGN_OR_RETURN(const RequestOutline outline, OutlineOf(body.substr(0, length)));
  const Json& json = outline.json;
  if (!json.is_object() || !json.contains("inputs")) {
    return InvalidArgument(
        R"(a request is like {"inputs": [{"name": "x", "datatype": "FP32", "shape": [2], "data": [1, 2]}]})");
  }
  if (const Json& id = Member(json, "id"); !id.is_null()) {
    if (!id.is_string()) return MustBe("id", "a string");
    form.id = id.get<std::string>();
  }
  ABSL_ASSIGN_OR_RETURN(const oip::Parameters parameters, ParametersIn(json));
  ABSL_RETURN_IF_ERROR(call.SetParameters(parameters));
  ABSL_ASSIGN_OR_RETURN(form.is_binary, FlagIn(json, "binary_data_output", false));

  std::string_view binary = body.substr(length);
  ABSL_RETURN_IF_ERROR(ForEachNamed(json, "inputs", "input", [&](const Json& input) {
    return DecodeInput(input, outline, binary, call);
  }));
  if (!binary.empty())
    return InvalidArgument("the last ", binary.size(), " bytes of the body belong to no input");
  return ForEachNamed(json, "outputs", "output", [&](const Json& output) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const oip::Parameters own, ParametersIn(output));
    ABSL_ASSIGN_OR_RETURN(const bool is_binary, FlagIn(output, "binary_data", form.is_binary));
    form.is_binary_at.push_back(is_binary);
    return call.AskFor(output["name"].get<std::string>(), own);
  });
}

absl::Status CheckEncodable(std::span<const oip::Tensor> outputs, const ReplyForm& form) {
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (form.IsBinary(i) || std::ranges::all_of(outputs[i].strings, IsUtf8)) continue;
    return InvalidArgument("output ", Quote(outputs[i].name),
                           " is not UTF-8; ask for it with the parameter 'binary_data'");
  }
  return absl::OkStatus();
}

HttpResponse EncodeInfer(std::string_view model, int64_t version,
                         std::span<const oip::Tensor> outputs, const ReplyForm& form) {
  HttpResponse response;
  std::string& json = response.body;
  absl::StrAppend(&json, R"({"model_name":)", JsonString(model), R"(,"model_version":")", version,
                  "\"");
  if (form.id) absl::StrAppend(&json, R"(,"id":)", JsonString(*form.id));
  json += R"(,"outputs":[)";
  std::vector<const oip::Tensor*> binary;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const oip::Tensor& tensor = outputs[i];
    absl::StrAppend(&json, i > 0 ? "," : "", R"({"name":)", JsonString(tensor.name),
                    R"(,"datatype":")", DatatypeName(tensor.dtype), R"(","shape":)",
                    Describe(tensor.shape));
    std::vector<std::string> parameters;
    if (!tensor.kind.empty()) parameters.push_back(R"("kind":)" + JsonString(tensor.kind));
    if (form.IsBinary(i)) {
      parameters.push_back(absl::StrCat(R"("binary_data_size":)", oip::RawSize(tensor)));
      binary.push_back(&tensor);
    } else {
      json += R"(,"data":)";
      AppendData(tensor, json);
    }
    if (!parameters.empty())
      absl::StrAppend(&json, R"(,"parameters":{)", absl::StrJoin(parameters, ","), "}");
    json += '}';
  }
  json += "]}";
  if (binary.empty()) return response;
  response.content_type = "application/octet-stream";
  response.headers.emplace_back("Inference-Header-Content-Length", absl::StrCat(json.size()));
  for (const oip::Tensor* tensor : binary) oip::AppendRaw(*tensor, response.body);
  return response;
}

}  // namespace torchd
