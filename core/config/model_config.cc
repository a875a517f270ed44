#include "core/config/model_config.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

#include "core/base/text.h"

namespace torchd {
namespace {

absl::Status Refuse(std::string_view key, std::string_view rule) {
  return absl::InvalidArgumentError(absl::StrCat(key, " must be ", rule));
}

absl::Status ValidateRollout(const ModelConfig& config) {
  for (size_t i = 0; i < config.gates.size(); ++i) {
    const Gate& gate = config.gates[i];
    const std::string which = absl::StrCat(" of gate ", i + 1);
    if (gate.outputs.empty()) return Refuse("outputs" + which, "given, with their expected values");
    if (!(gate.tolerance >= 0)) return Refuse("tolerance" + which, "at least 0");
    if (!(gate.relative_tolerance >= 0)) return Refuse("relative_tolerance" + which, "at least 0");
  }
  const auto& [enabled, rate, min_requests, period] = config.auto_rollback;
  if (!(rate >= 0) || rate >= 1)
    return Refuse("auto_rollback.max_failure_rate", "at least 0 and below 1, such as 0.05 or 5%");
  if (min_requests < 1) return Refuse("auto_rollback.min_requests", "at least 1");
  if (period < absl::ZeroDuration()) return Refuse("auto_rollback.period", "at least 0s");
  if (config.max_run_time && *config.max_run_time < absl::ZeroDuration())
    return Refuse("max_run_time", "at least 0s");
  if (config.retention.max_versions < 0) return Refuse("retention.max_versions", "at least 0");
  if (config.retention.max_age_ms < 0) return Refuse("retention.max_age", "at least 0s");
  if (config.source.path.empty() && !config.source.marker.empty())
    return Refuse("source.path", "given with source.marker");
  for (const auto& [pattern, replacement] : config.checkpoint.rename) {
    if (std::ranges::count(pattern, '*') == std::ranges::count(replacement, '*')) continue;
    return Refuse(absl::StrCat("the checkpoint.rename rule for ", Quote(pattern)),
                  "written with as many '*' on each side");
  }
  return absl::OkStatus();
}

absl::Status ValidateSpeed(const ModelConfig& config) {
  if (config.max_workers < 0) return Refuse("max_workers", "at least 0");
  if (!config.optimize && config.precision != Precision::kFp32)
    return Refuse("precision", "fp32 when optimize is false");
  constexpr std::string_view kNotRows = "at least 1, as dimension 0 holds the rows";
  bool pads = false;
  for (const auto& [name, input] : config.inputs) {
    if (!input.pad) continue;
    pads = true;
    const std::string key = absl::StrCat("inputs.", Printable(name), ".pad");
    if (input.pad->dim < 1) return Refuse(key + ".dim", kNotRows);
    if (input.shape &&
        (input.pad->dim >= std::ssize(*input.shape) || (*input.shape)[input.pad->dim] != -1))
      return Refuse(key, "along a dimension that is -1 in the input's shape");
  }
  for (const auto& [name, output] : config.outputs) {
    if (output.trim.empty()) continue;
    const std::string key = absl::StrCat("outputs.", Printable(name), ".trim");
    if (std::ranges::min(output.trim) < 1) return Refuse(key, kNotRows);
    if (!pads) return Refuse(key, "given with the `pad` of an input");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Validate(const ModelConfig& config) {
  if (config.max_queue < 1) return Refuse("max_queue", "at least 1");
  if (config.max_streams < 0) return Refuse("max_streams", "at least 0");
  if (config.keep_warm < 0) return Refuse("keep_warm", "at least 0");
  if (config.max_request_size < 0) return Refuse("max_request_size", "at least 0");
  if (config.max_run_memory < 0) return Refuse("max_run_memory", "at least 0");
  if (config.batching.max_size < 0) return Refuse("batching.max_size", "at least 0");
  if (config.batching.max_wait < absl::ZeroDuration() ||
      config.batching.max_wait > absl::Seconds(10)) {
    return Refuse("batching.max_wait", "between 0s and 10s");
  }
  const absl::StatusOr<KindHierarchy> kinds = KindHierarchy::Create(config.kinds);
  ABSL_RETURN_IF_ERROR(Annotate(kinds.status(), "kinds"));
  for (const auto& [name, output] : config.outputs)
    ABSL_RETURN_IF_ERROR(Annotate(kinds->Find(output.kind).status(), "output " + Quote(name)));
  for (const auto& [name, input] : config.inputs) {
    ABSL_RETURN_IF_ERROR(Annotate(kinds->Find(input.kind).status(), "input " + Quote(name)));
    if (input.shape && std::ranges::any_of(*input.shape, [](int64_t size) { return size < -1; })) {
      return Refuse(absl::StrCat("the shape of input ", Quote(name)),
                    "made of sizes, and -1 for any size");
    }
  }
  ABSL_RETURN_IF_ERROR(ValidateSpeed(config));
  return ValidateRollout(config);
}

void AdoptRules(const ModelConfig& config, const StatedRules& stated, const StoredFile& file,
                Policy& policy) {
  if (stated.gates) policy.gates = config.gates.empty() ? StoredFile() : file;
  if (stated.auto_rollback) policy.auto_rollback = config.auto_rollback;
  if (stated.source) policy.source = config.source;
  if (stated.max_versions) policy.retention.max_versions = config.retention.max_versions;
  if (stated.max_age) policy.retention.max_age_ms = config.retention.max_age_ms;
}

}  // namespace torchd
