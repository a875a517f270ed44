#include "server/config/config_proto.h"

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"

#include "core/base/text.h"
#include "proto/values.h"

namespace torchd {
namespace {

constexpr int64_t kDefaultBatchSize = 8;

absl::Duration DurationOf(const google::protobuf::Duration& duration) {
  return absl::Seconds(duration.seconds()) + absl::Nanoseconds(duration.nanos());
}

absl::StatusOr<PlainValues> ValuesOf(const google::protobuf::RepeatedPtrField<v1::Value>& given) {
  PlainValues values;
  for (const v1::Value& value : given) {
    ABSL_ASSIGN_OR_RETURN(values.emplace_back(), FromProto(value));
  }
  return values;
}

FitOptions FitOptionsOf(const v1::CheckpointConfig& given) {
  return {.optional = {given.optional().begin(), given.optional().end()},
          .allow_non_finite = given.allow_non_finite(),
          .tied = {given.tied().begin(), given.tied().end()},
          .rename = {given.rename().begin(), given.rename().end()},
          .resizable = {given.resizable().begin(), given.resizable().end()},
          .allow_narrowing = given.allow_narrowing(),
          .key = std::string(given.key())};
}

absl::Status ReadRollout(const v1::ModelConfig& proto, ModelConfig& config) {
  for (const v1::Gate& given : proto.gates()) {
    Gate& gate = config.gates.emplace_back(Gate{.name = std::string(given.name())});
    ABSL_ASSIGN_OR_RETURN(gate.inputs, ValuesOf(given.inputs()));
    ABSL_ASSIGN_OR_RETURN(gate.outputs, ValuesOf(given.outputs()));
    if (given.has_tolerance()) gate.tolerance = given.tolerance();
    gate.relative_tolerance = given.relative_tolerance();
  }
  const v1::AutoRollbackConfig& rollback = proto.auto_rollback();
  config.auto_rollback.enabled =
      proto.has_auto_rollback() && (!rollback.has_enabled() || rollback.enabled());
  if (proto.no_gates() && !config.gates.empty())
    return absl::InvalidArgumentError("no_gates does not go with gates");
  config.stated = {.gates = proto.no_gates() || !config.gates.empty(),
                   .auto_rollback = proto.has_auto_rollback(),
                   .source = proto.has_source(),
                   .max_versions = proto.retention().has_max_versions(),
                   .max_age = proto.retention().has_max_age()};
  if (rollback.has_max_failure_rate())
    config.auto_rollback.max_failure_rate = rollback.max_failure_rate();
  if (rollback.has_min_requests()) config.auto_rollback.min_requests = rollback.min_requests();
  if (rollback.has_period()) config.auto_rollback.period = DurationOf(rollback.period());
  if (proto.retention().has_max_versions())
    config.retention.max_versions = proto.retention().max_versions();
  config.retention.max_age_ms = absl::ToInt64Milliseconds(
      absl::Ceil(DurationOf(proto.retention().max_age()), absl::Milliseconds(1)));
  config.source = {std::string(proto.source().path()), std::string(proto.source().marker())};
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ModelConfig> FromProto(const v1::ModelConfig& proto) {
  v1::ModelConfig known = proto;
  known.DiscardUnknownFields();
  if (known.ByteSizeLong() != proto.ByteSizeLong())
    return absl::InvalidArgumentError(
        "it has a key that this torchd does not know; it needs a newer one");
  ModelConfig config;
  if (proto.has_max_run_time()) config.max_run_time = DurationOf(proto.max_run_time());
  config.allow_train_mode = proto.allow_train_mode();
  config.allow_unchecked_inputs = proto.allow_unchecked_inputs();
  if (!proto.method().empty()) config.method = proto.method();
  for (const auto& [name, given] : proto.inputs()) {
    InputConfig& input = config.inputs[name];
    input.rename = given.rename();
    input.kind = given.kind();
    if (given.dtype() != v1::DTYPE_UNSPECIFIED) {
      ABSL_ASSIGN_OR_RETURN(input.dtype, FromProto(given.dtype()));
    }
    if (!given.shape().empty()) input.shape.emplace(given.shape().begin(), given.shape().end());
    if (given.has_pad())
      input.pad = {given.pad().has_dim() ? given.pad().dim() : Pad().dim, given.pad().value()};
  }
  for (const auto& [name, given] : proto.outputs()) {
    config.outputs[name] = {std::string(given.rename()),
                            std::string(given.kind()),
                            {given.trim().begin(), given.trim().end()}};
  }
  for (const v1::Sample& given : proto.samples()) {
    ABSL_ASSIGN_OR_RETURN(config.samples.emplace_back(), ValuesOf(given.inputs()));
  }
  if (proto.has_batching()) {
    const v1::BatchingConfig& batching = proto.batching();
    config.batching.max_size = batching.has_max_size() ? batching.max_size() : kDefaultBatchSize;
    config.batching.max_wait = DurationOf(batching.max_wait());
  }
  if (proto.has_max_queue()) config.max_queue = proto.max_queue();
  if (proto.has_max_streams()) config.max_streams = proto.max_streams();
  if (proto.has_keep_warm()) config.keep_warm = proto.keep_warm();
  config.checkpoint = FitOptionsOf(proto.checkpoint());
  if (!proto.device().empty()) config.device = absl::AsciiStrToLower(proto.device());
  config.max_request_size = proto.max_request_size();
  config.max_run_memory = proto.max_run_memory();
  for (const auto& [name, kind] : proto.kinds())
    config.kinds[name].assign(kind.parents().begin(), kind.parents().end());
  if (proto.has_optimize()) config.optimize = proto.optimize();
  const std::optional<Precision> precision = PrecisionFromName(proto.precision());
  if (!precision && !proto.precision().empty()) {
    return absl::InvalidArgumentError("precision must be fp32, bf16 or int8, not " +
                                      Quote(proto.precision()));
  }
  config.precision = precision.value_or(Precision::kFp32);
  config.max_workers = proto.max_workers();
  ABSL_RETURN_IF_ERROR(ReadRollout(proto, config));
  return config;
}

}  // namespace torchd
