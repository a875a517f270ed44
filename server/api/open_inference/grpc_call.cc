#include "server/api/open_inference/grpc_call.h"

#include <algorithm>
#include <climits>
#include <cstring>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"

#include "core/base/text.h"
#include "proto/datatypes.h"
#include "server/api/grpc/caller.h"
#include "server/api/grpc/predict_codec.h"

namespace torchd {
namespace {

// Leaves room for the names and shapes.
constexpr size_t kMaxOutputBytes = INT_MAX - (size_t{1} << 20U);

oip::Parameters ParametersOf(
    const google::protobuf::Map<std::string, inference::InferParameter>& given) {
  oip::Parameters parameters;
  for (const auto& [name, value] : given) {
    if (value.has_bool_param()) parameters.emplace_back(name, value.bool_param());
    if (value.has_int64_param()) parameters.emplace_back(name, value.int64_param());
    if (value.has_double_param()) parameters.emplace_back(name, value.double_param());
    if (value.has_string_param()) parameters.emplace_back(name, std::string(value.string_param()));
    if (value.has_uint64_param()) {
      parameters.emplace_back(
          name, static_cast<int64_t>(std::min<uint64_t>(value.uint64_param(), INT64_MAX)));
    }
  }
  return parameters;
}

template <typename Element, typename Given>
absl::Status FillAs(const google::protobuf::RepeatedField<Given>& given, oip::Tensor& tensor) {
  ABSL_RETURN_IF_ERROR(oip::CheckCount(tensor, given.size()));
  std::string raw(given.size() * sizeof(Element), '\0');
  for (int i = 0; i < given.size(); ++i) {
    const auto element = static_cast<Element>(given[i]);
    if constexpr (sizeof(Element) < sizeof(Given)) {
      if (!std::in_range<Element>(given[i])) {
        return InvalidArgument("element ", i, " is ", given[i], ", which ",
                               DatatypeName(tensor.dtype), " cannot hold");
      }
    }
    std::memcpy(&raw[i * sizeof(Element)], &element, sizeof(Element));
  }
  return oip::Fill(raw, tensor);
}

absl::Status FillFromContents(const inference::InferTensorContents& contents, oip::Tensor& tensor) {
  if (!tensor.dtype) {
    ABSL_RETURN_IF_ERROR(oip::CheckCount(tensor, contents.bytes_contents_size()));
    tensor.strings.assign(contents.bytes_contents().begin(), contents.bytes_contents().end());
    return absl::OkStatus();
  }
  switch (*tensor.dtype) {
    case DType::kBool:
      return FillAs<bool>(contents.bool_contents(), tensor);
    case DType::kI8:
      return FillAs<int8_t>(contents.int_contents(), tensor);
    case DType::kI16:
      return FillAs<int16_t>(contents.int_contents(), tensor);
    case DType::kI32:
      return FillAs<int32_t>(contents.int_contents(), tensor);
    case DType::kI64:
      return FillAs<int64_t>(contents.int64_contents(), tensor);
    case DType::kU8:
      return FillAs<uint8_t>(contents.uint_contents(), tensor);
    case DType::kU16:
      return FillAs<uint16_t>(contents.uint_contents(), tensor);
    case DType::kU32:
      return FillAs<uint32_t>(contents.uint_contents(), tensor);
    case DType::kU64:
      return FillAs<uint64_t>(contents.uint64_contents(), tensor);
    case DType::kF32:
      return FillAs<float>(contents.fp32_contents(), tensor);
    case DType::kF64:
      return FillAs<double>(contents.fp64_contents(), tensor);
    default:
      return InvalidArgument(DatatypeName(tensor.dtype), " can be sent only in raw_input_contents");
  }
}

}  // namespace

void OpenCall::Start(Registry& registry, const Access& access,
                     const grpc::CallbackServerContext& context,
                     inference::ModelInferRequest& proto) {
  context_ = &context;
  id_ = proto.id();
  request.model = proto.model_name();
  if (const absl::Status allowed = CheckMayPredict(access, context, request.model); !allowed.ok()) {
    registry.Deny(*this, allowed);
    return;
  }
  request.deadline = DeadlineOf(context);
  // Raw contents become tensors as they are. Typed contents are copied twice.
  size_t bytes = 0;
  for (const auto& input : proto.inputs())
    bytes += input.has_contents() ? input.contents().SpaceUsedLong() : 0;
  const absl::StatusOr<MemoryBudget::Reservation> room = registry.budget().TryReserve(2 * bytes);
  const absl::Status decoded = room.ok() ? Decode(proto) : room.status();
  decoded.ok() ? registry.Predict(*this) : registry.Refuse(*this, decoded);
}

std::string OpenCall::Id() const { return RequestIdOf(*context_, id_); }

absl::Status OpenCall::Decode(inference::ModelInferRequest& proto) {
  oip::ChooseVersion(proto.model_version(), request);
  ABSL_RETURN_IF_ERROR(SetParameters(ParametersOf(proto.parameters())));
  const bool is_raw = proto.raw_input_contents_size() > 0;
  const auto add_input = [&](int index) -> absl::Status {
    const inference::ModelInferRequest::InferInputTensor& input = proto.inputs(index);
    const oip::Parameters parameters = ParametersOf(input.parameters());
    ABSL_RETURN_IF_ERROR(CheckTensorParameters(parameters));
    ABSL_ASSIGN_OR_RETURN(oip::Tensor tensor,
                          oip::StartTensor(input.name(), input.datatype(), input.shape()));
    if (is_raw && (index >= proto.raw_input_contents_size() || input.contents().ByteSizeLong() > 0))
      return InvalidArgument("either every input is in raw_input_contents, or none is");
    ABSL_RETURN_IF_ERROR(
        is_raw ? oip::Adopt(std::move(*proto.mutable_raw_input_contents(index)), tensor)
               : FillFromContents(input.contents(), tensor));
    return AddInput(std::move(tensor), parameters);
  };
  for (int i = 0; i < proto.inputs_size(); ++i) {
    if (const absl::Status added = add_input(i); !added.ok())
      return Annotate(added, "input " + Quote(proto.inputs(i).name()));
  }
  if (proto.raw_input_contents_size() > proto.inputs_size())
    return InvalidArgument("there are more raw_input_contents than inputs");
  for (const auto& output : proto.outputs()) {
    const absl::Status asked =
        AskFor(std::string(output.name()), ParametersOf(output.parameters()));
    if (!asked.ok()) return Annotate(asked, "output " + Quote(output.name()));
  }
  return absl::OkStatus();
}

absl::Status OpenCall::CheckOutputs(std::span<const oip::Tensor> outputs) const {
  size_t total = 0;
  for (const oip::Tensor& tensor : outputs) total += oip::RawSize(tensor);
  return total > kMaxOutputBytes ? ReplyTooLarge(total) : absl::OkStatus();
}

absl::Status OpenCall::Encode(absl::StatusOr<PredictResponse> response,
                              inference::ModelInferResponse& proto) {
  proto.set_id(id_);
  ABSL_ASSIGN_OR_RETURN(const std::vector<oip::Tensor> outputs, TakeOutputs(response.status()));
  proto.set_model_name(request.model);
  proto.set_model_version(absl::StrCat(response->version));
  for (const oip::Tensor& tensor : outputs) {
    inference::ModelInferResponse::InferOutputTensor& output = *proto.add_outputs();
    output.set_name(tensor.name);
    output.set_datatype(DatatypeName(tensor.dtype));
    output.mutable_shape()->Assign(tensor.shape.begin(), tensor.shape.end());
    if (!tensor.kind.empty()) (*output.mutable_parameters())["kind"].set_string_param(tensor.kind);
    oip::AppendRaw(tensor, *proto.add_raw_output_contents());
  }
  return absl::OkStatus();
}

}  // namespace torchd
