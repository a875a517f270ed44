#include "server/api/grpc/predict_codec.h"

#include <algorithm>
#include <chrono>
#include <climits>
#include <utility>

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"

#include "core/base/text.h"
#include "core/tensor/convert.h"
#include "proto/values.h"

namespace torchd {
namespace {

// From this size up, the reply refers to an output's memory instead of copying it.
constexpr size_t kZeroCopySize = 4096;

absl::StatusOr<at::Tensor> DecodeTensor(const v1::Tensor& tensor) {
  ABSL_ASSIGN_OR_RETURN(const TensorType type, CheckedTypeOf(tensor));
  return MakeTensor(type, [&](std::span<char> bytes) {
    auto end = bytes.begin();
    for (const std::string_view chunk : tensor.data().Chunks())
      end = std::ranges::copy(chunk, end).out;
    return absl::OkStatus();
  });
}

}  // namespace

absl::Time DeadlineOf(const grpc::CallbackServerContext& context) {
  const auto deadline = context.deadline();
  return deadline == std::chrono::system_clock::time_point::max() ? absl::InfiniteFuture()
                                                                  : absl::FromChrono(deadline);
}

absl::Status Decode(const grpc::CallbackServerContext& context, const v1::PredictRequest& proto,
                    MemoryBudget& budget, PredictRequest& request) {
  request.deadline = DeadlineOf(context);
  request.model = proto.model();
  request.version = proto.version();
  request.label = proto.label();
  request.routing_key = proto.routing_key();
  request.method = proto.method();
  request.priority = proto.priority();
  if (std::cmp_greater(proto.outputs_size(), kMaxInputs))
    return InvalidArgument("it names ", proto.outputs_size(), " outputs; the limit is ",
                           kMaxInputs);
  request.outputs.assign(proto.outputs().begin(), proto.outputs().end());
  if (std::cmp_greater(proto.inputs_size(), kMaxInputs))
    return InvalidArgument("there are ", proto.inputs_size(), " inputs; the limit is ", kMaxInputs);
  size_t bytes = 0;
  for (const v1::Value& given : proto.inputs()) bytes += given.tensor().data().size();
  ABSL_ASSIGN_OR_RETURN(const MemoryBudget::Reservation room, budget.TryReserve(bytes));
  request.inputs.reserve(proto.inputs_size());
  for (const v1::Value& given : proto.inputs()) {
    NamedValue& input = request.inputs.emplace_back(NamedValue{.name = std::string(given.name())});
    ScalarFromProto(given, input.value);
    if (!given.has_tensor()) continue;
    absl::StatusOr<at::Tensor> tensor = DecodeTensor(given.tensor());
    if (!tensor.ok()) return Annotate(tensor.status(), absl::StrCat("input ", Quote(input.name)));
    input.value = *std::move(tensor);
    input.kind = given.tensor().kind();
  }
  return absl::OkStatus();
}

absl::Status Encode(const PredictResponse& response, v1::PredictResponse& proto) {
  proto.set_version(response.version);
  size_t total = 0;
  for (const NamedValue& output : response.outputs) {
    v1::Value& value = *proto.add_outputs();
    value.set_name(output.name);
    ScalarToProto(output.value, value);
    if (output.tensor() == nullptr) continue;
    const at::Tensor& tensor = *output.tensor();
    ABSL_ASSIGN_OR_RETURN(const TensorType type, TypeOf(tensor));
    v1::Tensor& encoded = *value.mutable_tensor();
    encoded.set_dtype(ToProto(type.dtype));
    if (!output.kind.empty()) encoded.set_kind(output.kind);
    encoded.mutable_shape()->Assign(type.shape.begin(), type.shape.end());
    const std::string_view bytes = BytesOf(tensor);
    encoded.set_data(bytes.size() < kZeroCopySize ? absl::Cord(bytes)
                                                  : absl::MakeCordFromExternal(bytes, [tensor] {}));
    total += bytes.size();
  }
  return total > INT_MAX / 2 && proto.ByteSizeLong() > INT_MAX ? ReplyTooLarge(total)
                                                               : absl::OkStatus();
}

Unsent CountReply(grpc::CallbackServerContext& context, const google::protobuf::Message& reply) {
  return CountUnsent(reply.ByteSizeLong(), [&context] { context.TryCancel(); });
}

absl::Status ReplyTooLarge(size_t bytes) {
  return ResourceExhausted("the outputs take ", HumanBytes(bytes),
                           ", and a reply holds at most 2 GiB; send fewer rows");
}

}  // namespace torchd
