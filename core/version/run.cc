#include "core/version/run.h"

#include <utility>

#include "absl/container/inlined_vector.h"
#include "c10/core/InferenceMode.h"

#include "core/base/text.h"
#include "core/kernels/operators.h"
#include "core/tensor/convert.h"
#include "core/tensor/errors.h"
#include "core/tensor/run_guard.h"
#include "core/version/batching.h"
#include "core/version/padded.h"

namespace torchd {
namespace {

absl::StatusOr<Values> RunWithKinds(const KindHierarchy& kinds, Replica& replica,
                                    std::string_view method, const Values& inputs,
                                    const RunHints& hints) {
  if (kinds.empty()) return replica.Run(method, inputs, hints);
  for (const NamedValue& input : inputs) {
    if (input.tensor() == nullptr) continue;
    ABSL_ASSIGN_OR_RETURN(Kind kind, kinds.Find(input.kind));
    SetKind(*input.tensor(), std::move(kind));
  }
  const KindTracking tracking;
  ABSL_ASSIGN_OR_RETURN(Values outputs, replica.Run(method, inputs, hints));
  for (NamedValue& output : outputs) {
    if (output.tensor() != nullptr) output.kind = KindOf(*output.tensor()).name();
  }
  return outputs;
}

absl::StatusOr<Values> RunAsDeclared(const Interface& interface, Replica& replica,
                                     std::string_view method, const Values& inputs,
                                     const RunHints& hints) {
  const DeclaredBinding* binding = interface.BindingOf(method);
  if (binding == nullptr) return RunWithKinds(interface.kinds(), replica, method, inputs, hints);
  ABSL_ASSIGN_OR_RETURN(Values outputs, RunWithKinds(interface.kinds(), replica, method,
                                                     binding->ToModule(inputs), hints));
  return binding->FromModule(std::move(outputs));
}

absl::StatusOr<Values> RunJoined(const Version& version, Replica& replica, std::string_view method,
                                 std::span<const Values* const> requests,
                                 std::span<const Version* const> owners,
                                 std::span<const std::string> wanted) {
  absl::InlinedVector<Adaptation::Request, 1> adapted;
  if (owners.empty()) adapted.push_back({&version.terms});
  for (size_t i = 0; i < owners.size(); ++i)
    adapted.push_back(
        {&owners[i]->terms, RowsOf(*requests[i]), LengthOf(version.padding, *requests[i])});
  const Adaptation adaptation(adapted);
  if (requests.size() == 1)
    return RunAsDeclared(version.interface, replica, method, *requests[0], {.outputs = wanted});
  return RunAsDeclared(version.interface, replica, method, JoinRows(version.padding, requests),
                       {LengthsByRow(version.padding, requests), wanted});
}

// Copies the outputs that could share memory with the replica. An output that the scope does not
// own is a view of an input, a weight or a constant. With kKeep, any output may be part of the
// state.
absl::Status TakeOutputs(Scope& scope, State state, Values& outputs) {
  for (NamedValue& output : outputs) {
    at::Tensor* tensor = output.tensor();
    if (tensor == nullptr) continue;
    *tensor = Dense(tensor->layout() == at::kStrided ? Contiguous(*tensor) : *tensor);
    if (const absl::Status typed = TypeOf(*tensor).status(); !typed.ok())
      return Unimplemented("output ", Quote(output.name), " cannot be sent: ", typed.message());
    if (state == State::kKeep || !scope.Owns(*tensor)) *tensor = tensor->clone();
  }
  for (const NamedValue& output : outputs) {
    if (output.tensor() != nullptr) scope.Detach(*output.tensor());
  }
  return absl::OkStatus();
}

}  // namespace

RunResult RunInScope(const Version& version, std::unique_ptr<Replica>& replica,
                     std::string_view method, std::span<const Values* const> requests, State state,
                     std::function<bool()> is_abandoned, std::span<const Version* const> owners,
                     std::span<const std::string> wanted) {
  if (replica == nullptr) {
    absl::StatusOr<std::unique_ptr<Replica>> clone = version.prepared->Clone();
    if (!clone.ok()) return {.outputs = clone.status()};
    replica = *std::move(clone);
  }
  Scope scope(version.escaped);
  const RunLimits limits{static_cast<size_t>(version.config->max_run_memory),
                         version.budget->max_tensor_bytes(), std::move(is_abandoned)};
  const RunGuard guard(limits);
  RunResult result;
  result.outputs = CatchErrors([&]() -> absl::StatusOr<Values> {
    const c10::InferenceMode inference;
    ABSL_ASSIGN_OR_RETURN(Values outputs,
                          RunJoined(version, *replica, method, requests, owners, wanted));
    ABSL_RETURN_IF_ERROR(TakeOutputs(scope, state, outputs));
    return outputs;
  });
  if (!guard.verdict().ok()) result.outputs = guard.verdict();
  result.was_abandoned = absl::IsCancelled(guard.verdict());
  if (state == State::kReset) {
    const auto is_modified = [&]() -> absl::StatusOr<bool> { return replica->Modified(); };
    // A failed run may have left a kind on a weight, which no check sees.
    const bool may_have_left_kind = !result.outputs.ok() && !version.interface.kinds().empty();
    if (may_have_left_kind || CatchErrors(is_modified).value_or(true)) {
      result.wrote_to_itself = result.outputs.ok();
      replica.reset();
    }
  }
  result.usage = scope.End();
  if (!result.outputs.ok() && result.usage.failed_allocation_bytes > 0) {
    result.outputs = ResourceExhausted("out of memory allocating ",
                                       HumanBytes(result.usage.failed_allocation_bytes));
  }
  return result;
}

}  // namespace torchd
