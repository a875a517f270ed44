#include "server/repository/config_proto.h"

#include "absl/status/status_macros.h"

#include "proto/values.h"

namespace torchd {
namespace {

constexpr int64_t kDefaultBatchSize = 8;

}  // namespace

absl::StatusOr<ModelConfig> FromProto(const v1::ModelConfig& proto) {
  ModelConfig config;
  if (!proto.method().empty()) config.method = proto.method();
  for (const auto& [name, given] : proto.inputs()) {
    InputConfig& input = config.inputs[name];
    input.rename = given.rename();
    input.kind = given.kind();
    if (given.dtype() != v1::DTYPE_UNSPECIFIED) {
      ABSL_ASSIGN_OR_RETURN(input.dtype, FromProto(given.dtype()));
    }
    if (!given.shape().empty()) input.shape.emplace(given.shape().begin(), given.shape().end());
  }
  for (const auto& [name, given] : proto.outputs())
    config.outputs[name] = {std::string(given.rename()), std::string(given.kind())};
  for (const v1::Sample& given : proto.samples()) {
    PlainValues& sample = config.samples.emplace_back();
    for (const v1::Value& value : given.inputs()) {
      ABSL_ASSIGN_OR_RETURN(sample.emplace_back(), FromProto(value));
    }
  }
  if (proto.has_batching()) {
    const v1::BatchingConfig& batching = proto.batching();
    config.batching.max_size = batching.has_max_size() ? batching.max_size() : kDefaultBatchSize;
    config.batching.max_wait = absl::Seconds(batching.max_wait().seconds()) +
                               absl::Nanoseconds(batching.max_wait().nanos());
  }
  if (proto.has_max_queue()) config.max_queue = proto.max_queue();
  if (proto.has_max_streams()) config.max_streams = proto.max_streams();
  if (proto.has_keep_warm()) config.keep_warm = proto.keep_warm();
  config.checkpoint.optional.assign(proto.checkpoint().optional().begin(),
                                    proto.checkpoint().optional().end());
  config.checkpoint.allow_non_finite = proto.checkpoint().allow_non_finite();
  config.checkpoint.tied.insert(proto.checkpoint().tied().begin(), proto.checkpoint().tied().end());
  if (!proto.device().empty()) config.device = proto.device();
  for (const auto& [name, kind] : proto.kinds())
    config.kinds[name].assign(kind.parents().begin(), kind.parents().end());
  ABSL_RETURN_IF_ERROR(Validate(config));
  return config;
}

}  // namespace torchd
