#include "core/version/prober.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"

#include "core/base/text.h"
#include "core/module/value.h"

namespace torchd {
namespace {

// A change whose probes are quick is carried out even if its caller has gone, so that the caller's
// retry finds the result.
constexpr absl::Duration kQuickProbe = absl::Seconds(2);

}  // namespace

RunResult Prober::Run(const Version& version, std::unique_ptr<Replica>& replica,
                      std::string_view method, std::span<const Values* const> requests) {
  const absl::Duration limit = version.max_check_time;
  const auto is_over = [this, limit, start = absl::Now()] {
    const absl::Duration so_far = absl::Now() - start;
    if (limit > absl::ZeroDuration() && so_far > limit) return true;
    has_given_up_ = has_given_up_ || (so_far > kQuickProbe && is_abandoned_ && is_abandoned_());
    return has_given_up_;
  };
  RunResult result = RunInScope(version, replica, method, requests, State::kReset, is_over);
  if (result.was_abandoned) {
    result.outputs = absl::DeadlineExceededError(absl::StrCat(
        "it had not ended after ", absl::FormatDuration(limit), "; --max-check-time raises that"));
  }
  return result;
}

RunResult Prober::Run(const Version& version, std::unique_ptr<Replica>& replica,
                      const Probe& probe) {
  const absl::StatusOr<Values> inputs = FromPlain(probe.inputs);
  if (!inputs.ok()) return {.outputs = inputs.status()};
  if (const Task* task = version.interface.TaskOf(probe.method))
    return {.outputs = RunTask(version, replica, *task, *inputs)};
  return Run(version, replica, probe.method, std::array{&*inputs});
}

absl::StatusOr<Values> Prober::Ask(const Version& version, std::unique_ptr<Replica>& replica,
                                   Values inputs) {
  const Signature& signature = version.interface.signatures()[0];
  ABSL_RETURN_IF_ERROR(version.interface.Accept(signature, inputs));
  ABSL_ASSIGN_OR_RETURN(
      Values outputs,
      Run(version, replica, signature.method, std::array{&std::as_const(inputs)}).outputs);
  ABSL_RETURN_IF_ERROR(version.interface.Present(signature, outputs));
  return outputs;
}

absl::StatusOr<Values> Prober::RunTask(const Version& version, std::unique_ptr<Replica>& replica,
                                       const Task& task, const Values& inputs) {
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<TaskRun> run, TaskRun::Start(task, inputs));
  for (size_t i = 0; i < run->size(); ++i) {
    ABSL_ASSIGN_OR_RETURN(Values values, run->Prepare(i, *version.budget));
    if (!run->output().empty()) {
      ABSL_ASSIGN_OR_RETURN(values, Ask(version, replica, std::move(values)));
    }
    ABSL_RETURN_IF_ERROR(run->Take(i, values));
  }
  return run->Finish();
}

absl::StatusOr<Values> Prober::Try(const Version& version, const Probe& probe) {
  const auto& signatures = version.interface.signatures();
  const auto signature = std::ranges::find(signatures, probe.method, &Signature::method);
  if (signature == signatures.end()) {
    return NotFound("it has no method ", Quote(probe.method),
                    Processing::IsNameOfTask(probe.method)
                        ? ", because " + version.interface.processing()->WhyMissing()
                        : "");
  }
  ABSL_ASSIGN_OR_RETURN(const Values inputs, FromPlain(probe.inputs));
  ABSL_RETURN_IF_ERROR(version.interface.Check(*signature, inputs));
  std::unique_ptr<Replica> replica;
  absl::StatusOr<Values> outputs = Run(version, replica, probe).outputs;
  if (outputs.ok()) return outputs;
  return version.interface.Explain(outputs.status(), *signature, inputs, nullptr);
}

}  // namespace torchd
