#include "server/config/config_proto.h"

#include "google/protobuf/util/json_util.h"

#include "proto/values.h"
#include "server/config/config_yaml.h"

namespace torchd {
namespace {

absl::StatusOr<PlainValues> TakeValues(google::protobuf::RepeatedPtrField<v1::Value>& given) {
  PlainValues values;
  for (const v1::Value& value : given) {
    ABSL_ASSIGN_OR_RETURN(values.emplace_back(), FromProto(value));
  }
  given.Clear();
  return values;
}

}  // namespace

absl::StatusOr<ModelConfig> FromProto(const v1::ModelConfig& proto) {
  v1::ModelConfig rest = proto;
  rest.DiscardUnknownFields();
  if (rest.ByteSizeLong() != proto.ByteSizeLong())
    return InvalidArgument("it has a key that this torchd does not know; upgrade torchd");

  ModelConfig config;
  for (v1::Sample& sample : *rest.mutable_samples()) {
    ABSL_ASSIGN_OR_RETURN(config.samples.emplace_back(), TakeValues(*sample.mutable_inputs()));
  }
  for (v1::Gate& given : *rest.mutable_gates()) {
    Gate& gate = config.gates.emplace_back();
    ABSL_ASSIGN_OR_RETURN(gate.inputs, TakeValues(*given.mutable_inputs()));
    ABSL_ASSIGN_OR_RETURN(gate.outputs, TakeValues(*given.mutable_outputs()));
  }
  rest.clear_samples();
  rest.clear_json();

  // Without the tensors, the message's JSON form is a torchd.yaml.
  google::protobuf::util::JsonPrintOptions options;
  options.preserve_proto_field_names = true;
  std::string json;
  const absl::Status printed = google::protobuf::util::MessageToJsonString(rest, &json, options);
  if (!printed.ok()) return InvalidArgument(printed.message());
  ABSL_RETURN_IF_ERROR(ReadConfigJson(json, config));
  if (!proto.json().empty()) {
    ABSL_RETURN_IF_ERROR(ReadConfigJson(proto.json(), config));
  }
  return config;
}

}  // namespace torchd
