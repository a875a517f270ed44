#include "core/serving/run.h"

#include <array>
#include <utility>

#include "ATen/ops/cat.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "c10/core/InferenceMode.h"

#include "core/format/text.h"
#include "core/tensor/convert.h"
#include "core/tensor/errors.h"

namespace torchd {
namespace {

Values Join(std::span<const Values* const> requests) {
  Values joined = *requests[0];
  std::vector<at::Tensor> parts(requests.size());
  for (size_t input = 0; input < joined.size(); ++input) {
    if (joined[input].tensor() == nullptr) continue;
    for (size_t i = 0; i < parts.size(); ++i) parts[i] = *(*requests[i])[input].tensor();
    joined[input].value = at::cat(parts);
  }
  return joined;
}

// An output that the scope does not own is a view of an input, a weight or a constant: copy it.
absl::Status TakeOutputs(Scope& scope, Values& outputs) {
  for (NamedValue& output : outputs) {
    at::Tensor* tensor = output.tensor();
    if (tensor == nullptr) continue;
    *tensor = Dense(*tensor);
    if (const absl::Status typed = TypeOf(*tensor).status(); !typed.ok()) {
      return absl::UnimplementedError(
          absl::StrCat("output ", Quote(output.name), " cannot be sent: ", typed.message()));
    }
    if (!scope.Owns(*tensor)) *tensor = tensor->clone();
  }
  for (const NamedValue& output : outputs) {
    if (output.tensor() != nullptr) scope.Detach(*output.tensor());
  }
  return absl::OkStatus();
}

}  // namespace

RunResult RunInScope(const Version& version, std::unique_ptr<Replica>& replica,
                     std::string_view method, std::span<const Values* const> requests) {
  if (replica == nullptr) {
    absl::StatusOr<std::unique_ptr<Replica>> clone = version.prepared->Clone();
    if (!clone.ok()) return {.outputs = clone.status()};
    replica = *std::move(clone);
  }
  Scope scope(version.traffic->escaped);
  RunResult result;
  result.outputs = CatchErrors([&]() -> absl::StatusOr<Values> {
    const c10::InferenceMode inference;
    absl::StatusOr<Values> outputs = requests.size() == 1 ? replica->Run(method, *requests[0])
                                                          : replica->Run(method, Join(requests));
    if (outputs.ok()) {
      ABSL_RETURN_IF_ERROR(TakeOutputs(scope, *outputs));
    }
    return outputs;
  });
  result.wrote_to_itself = replica->Modified();
  if (result.wrote_to_itself) replica = version.prepared->Clone().value_or(nullptr);
  result.usage = scope.End();
  if (!result.outputs.ok() && result.usage.failed_allocation_bytes > 0) {
    result.outputs = absl::ResourceExhaustedError(absl::StrCat(
        "out of memory allocating ", HumanBytes(result.usage.failed_allocation_bytes)));
  }
  return result;
}

RunResult RunProbe(const Version& version, std::unique_ptr<Replica>& replica, const Probe& probe) {
  const absl::StatusOr<Values> inputs = FromPlain(probe.inputs);
  if (!inputs.ok()) return {.outputs = inputs.status()};
  return RunInScope(version, replica, probe.method, std::array{&*inputs});
}

}  // namespace torchd
