#include "core/serving/execution.h"

#include <array>
#include <utility>

#include "absl/time/clock.h"

#include "core/serving/batching.h"
#include "core/serving/run.h"

namespace torchd {
namespace {

constexpr absl::Duration kQuickRun = absl::Microseconds(500);

}  // namespace

Execution::Execution(std::span<Job* const> jobs, size_t worker)
    : version_(static_cast<PredictCall*>(jobs[0])->version_),
      replica_(version_->replicas[worker]),
      traffic_(*version_->traffic),
      started_(absl::Now()) {
  calls_.reserve(jobs.size());
  for (Job* job : jobs) calls_.push_back(static_cast<PredictCall*>(job));
}

void Execution::Run() {
  std::erase_if(calls_, [&](PredictCall* call) {
    traffic_.observer->OnDequeue(started_ - call->arrival);
    const absl::Status abandoned = call->Abandoned(started_);
    if (!abandoned.ok()) call->Finish(abandoned);
    return !abandoned.ok();
  });
  if (calls_.size() > 1 && version_->batching == Batching::kOn && RunTogether()) return;
  for (PredictCall* call : calls_) RunAlone(*call);
}

bool Execution::RunTogether() {
  std::vector<const Values*> requests;
  std::vector<int64_t> rows;
  for (const PredictCall* call : calls_) {
    requests.push_back(&call->request.inputs);
    rows.push_back(call->rows);
  }
  const RunResult result = RunInScope(*version_, replica_, calls_[0]->signature_->method, requests);
  traffic_.observer->OnRun(calls_.size(), result.usage.peak_bytes, result.usage.escaped_bytes);
  if (result.wrote_to_itself) StopBatching(*version_, "it writes to its own state");
  if (result.wrote_to_itself || !result.outputs.ok()) return false;
  absl::StatusOr<std::vector<Values>> parts = SplitRows(*result.outputs, rows);
  if (!parts.ok()) {
    StopBatching(*version_, parts.status().message());
    return false;
  }
  // The model ran on the joined copy, so the call's own inputs are still as they came.
  if (traffic_.recent.Wants(calls_[0]->arrival)) traffic_.recent.Offer(Copy(*calls_[0]));
  for (size_t i = 0; i < calls_.size(); ++i) Answer(*calls_[i], std::move((*parts)[i]));
  return true;
}

void Execution::RunAlone(PredictCall& call) {
  const Signature& signature = *call.signature_;
  Batching unchecked = Batching::kUnchecked;
  const bool decides = version_->batching == unchecked && call.rows > 0 &&
                       version_->batching.compare_exchange_strong(unchecked, Batching::kChecking);
  const bool remembers = traffic_.recent.Wants(call.arrival);
  const std::shared_ptr<const Probe> probe = decides || remembers ? Copy(call) : nullptr;

  RunResult result = RunInScope(*version_, replica_, signature.method,
                                std::array{&std::as_const(call.request.inputs)});
  traffic_.observer->OnRun(1, result.usage.peak_bytes, result.usage.escaped_bytes);
  if (result.wrote_to_itself && !decides) StopBatching(*version_, "it writes to its own state");

  const bool probe_works = probe != nullptr && result.outputs.ok();
  if (decides && !probe_works) version_->batching = Batching::kUnchecked;
  if (remembers && !probe_works) traffic_.recent.Retry();
  if (remembers && probe_works) traffic_.recent.Offer(probe);

  if (result.outputs.ok()) {
    Answer(call, *std::move(result.outputs));
  } else {
    traffic_.observer->OnModelError();
    const std::shared_ptr<const Probe> recent = traffic_.recent.Get();
    const bool comparable = recent != nullptr && recent->method == signature.method;
    call.Finish(version_->interface.Explain(result.outputs.status(), signature, call.request.inputs,
                                            comparable ? &recent->inputs : nullptr));
  }
  if (decides && probe_works) DecideBatching(*version_, replica_, *probe);
}

void Execution::Answer(PredictCall& call, Values outputs) {
  if (const absl::Status named = version_->interface.Present(*call.signature_, outputs);
      !named.ok()) {
    call.Finish(named);
  } else {
    const bool quick = absl::Now() - started_ < kQuickRun;
    call.Finish(std::move(outputs),
                quick && (&call != calls_.back() || traffic_.queue.depth() > 0));
  }
}

std::shared_ptr<const Probe> Execution::Copy(const PredictCall& call) {
  absl::StatusOr<PlainValues> inputs = ToPlain(call.request.inputs);
  if (!inputs.ok()) return nullptr;
  return std::make_shared<const Probe>(Probe{call.signature_->method, *std::move(inputs)});
}

}  // namespace torchd
