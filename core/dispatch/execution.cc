#include "core/dispatch/execution.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

#include "core/dispatch/stream.h"
#include "core/tensor/counters.h"
#include "core/tensor/run_guard.h"
#include "core/version/activity.h"
#include "core/version/batching.h"
#include "core/version/probes.h"

namespace torchd {
namespace {

constexpr absl::Duration kQuickRun = absl::Microseconds(500);
// How long a run may go on once its model has been unloaded.
constexpr absl::Duration kTimeAfterUnload = absl::Seconds(2);

}  // namespace

Execution::Execution(std::span<Job* const> jobs, size_t worker, IdleCores& idle_cores)
    : idle_cores_(idle_cores),
      live_(static_cast<PredictCall*>(jobs[0])->live_),
      replica_((*live_->replicas)[worker]),
      traffic_(*live_->traffic),
      observer_(static_cast<PredictCall*>(jobs[0])->observer()),
      started_(absl::Now()) {
  calls_.reserve(jobs.size());
  for (Job* job : jobs) calls_.push_back(static_cast<PredictCall*>(job));
}

void Execution::Run() {
  std::erase_if(calls_, [&](PredictCall* call) {
    observer_.OnDequeue(started_ - call->arrival);
    call->started_ = started_;
    const absl::Status abandoned = call->Abandoned(started_);
    if (!abandoned.ok()) call->Finish(abandoned);
    return !abandoned.ok();
  });
  if (calls_.size() <= 1 || !live_->batching->Allows(calls_[0]->form_) || !RunTogether()) {
    for (PredictCall* call : calls_) RunAlone(*call);
  }
  // Replace a discarded replica after answering, so that no caller waits for the clone. If cloning
  // fails, the next run tries again.
  if (replica_ == nullptr) replica_ = live_->version.prepared->Clone().value_or(nullptr);
}

RunResult Execution::RunModel(std::span<PredictCall* const> calls,
                              std::span<const Values* const> requests) {
  const PredictCall& first = *calls[0];
  const LiveVersion& live = *first.live_;
  Stream* const stream = first.request.stream;  // a stream's request is never in a batch
  const IdleCores::Run run(idle_cores_, live_->last_run_ns);
  Activity::Facts facts{traffic_.model, live.number(), "", requests[0]};
  for (const PredictCall* call : calls) {
    if (const std::string id = call->Id(); !id.empty())
      absl::StrAppend(&facts.request_ids, facts.request_ids.empty() ? "" : ", ", id);
  }
  const Activity activity(std::move(facts));
  MemoryBudget& budget = *live_->version.budget;
  if (first.bytes >= MemoryBudget::kSmall && budget.max_tensor_bytes() != INT64_MAX)
    budget.Refresh();

  struct {
    std::span<PredictCall* const> calls;
    absl::Time start = absl::Now();
    bool is_stream;
    absl::Status overrun;
  } watch{.calls = calls, .is_stream = stream != nullptr};
  const auto should_stop = [this, &watch] {
    if (std::ranges::all_of(watch.calls, &PredictCall::IsAbandoned)) return true;
    watch.overrun = CheckRunTime(watch.start, watch.is_stream);
    return !watch.overrun.ok();
  };
  std::vector<const Version*> owners;
  if (calls.size() > 1) {
    for (const PredictCall* call : calls) owners.push_back(&call->live_->version);
  }
  RunResult result = RunInScope(live.version, stream != nullptr ? stream->replica_ : replica_,
                                first.signature_->method, requests,
                                stream != nullptr ? State::kKeep : State::kReset, should_stop,
                                owners, first.wanted_);
  if (result.was_abandoned && !watch.overrun.ok()) {
    result.outputs = watch.overrun;
    result.was_abandoned = false;
  }
  observer_.OnRun(calls.size(), result.usage.peak_bytes, result.usage.escaped_bytes);
  for (auto call = calls.begin(); call != calls.end() && !first.is_shadow_; ++call) {
    if (std::ranges::find(calls.begin(), call, (*call)->live_, &PredictCall::live_) == call)
      (*call)->live_->totals.runs.fetch_add(1, std::memory_order_relaxed);
  }
  if (result.wrote_to_itself) StopBatchingStatefulVersion(live_->version, *live_->batching);
  return result;
}

absl::Status Execution::CheckRunTime(absl::Time start, bool is_stream) const {
  const absl::Time now = absl::Now();
  const absl::Duration limit = live_->version.max_run_time;
  if (limit > absl::ZeroDuration() && now - start > limit) {
    return absl::DeadlineExceededError(
        absl::StrCat("the run was stopped after ", absl::FormatDuration(limit),
                     "; max_run_time in the model's config raises that"));
  }
  // Streams survive an unload.
  if (!is_stream && now - start > kTimeAfterUnload &&
      now - absl::FromUnixNanos(traffic_.unloaded_at) > kTimeAfterUnload)
    return absl::CancelledError("the run was stopped, as the model was unloaded");
  return absl::OkStatus();
}

bool Execution::RunTogether() {
  std::vector<const Values*> requests;
  requests.reserve(calls_.size());
  for (const PredictCall* call : calls_) requests.push_back(&call->request.inputs);
  const RunResult result = RunModel(calls_, requests);
  if (result.wrote_to_itself || !result.outputs.ok()) return false;
  absl::StatusOr<std::vector<Values>> parts =
      SplitRows(live_->version.padding, *result.outputs, requests);
  if (!parts.ok()) {
    StopBatchingForm(live_->version, *live_->batching, calls_[0]->form_, *requests[0],
                     parts.status().message());
    return false;
  }
  // The model ran on the joined copy, so the call's own inputs are still as they came.
  if (calls_[0]->IsDueForSample()) calls_[0]->KeepSample(calls_[0]->CopyInputs());
  for (size_t i = 0; i < calls_.size(); ++i) Answer(*calls_[i], std::move((*parts)[i]));
  return true;
}

void Execution::RunAlone(PredictCall& call) {
  // Earlier calls of the batch may have used up this call's time.
  if (calls_.size() > 1 && call.IsAbandoned()) {
    call.Finish(call.WhyAbandoned());
    return;
  }
  const std::shared_ptr<LiveVersion> live = call.live_;
  const Signature& signature = *call.signature_;
  const std::string form = std::move(call.form_);  // the call is gone once it is answered
  const bool decides = !form.empty() && call.batch_key.empty() && call.bytes <= kMaxKeptBytes &&
                       live->batching->Claim(form);
  Stream* const stream = call.request.stream;

  has_state_ = stream != nullptr && stream->replica_ != nullptr;
  const bool samples = call.IsDueForSample() && !has_state_;
  const bool is_on_trial = live->trial.active() && !has_state_ && !call.is_part;
  const std::shared_ptr<const Probe> probe =
      decides || samples || is_on_trial ? call.CopyInputs() : nullptr;
  inputs_as_they_came_ = probe;

  const ByteMeter meter;
  RunResult result = RunModel(std::array{&call}, std::array{&std::as_const(call.request.inputs)});
  if (stream != nullptr && result.outputs.ok())
    stream->Grow(meter.bytes(), call.request.inputs, *result.outputs);

  const bool probe_works = probe != nullptr && result.outputs.ok();
  if (decides && !probe_works) live->batching->Release(form);
  if (samples && probe_works) call.KeepSample(probe);

  if (result.outputs.ok()) {
    Answer(call, *std::move(result.outputs));
  } else if (result.was_abandoned) {
    call.Finish(call.WhyAbandoned());
  } else if (kShortOfMemory.IsOn(result.outputs.status())) {
    call.Finish(result.outputs.status());
  } else {
    observer_.OnModelError();
    Count(call, nullptr);
    const std::shared_ptr<const Probe> recent = traffic_.recent.Get()[signature.method];
    call.Finish(kModelFailed.AddTo(
        live->version.interface.Explain(result.outputs.status(), signature, call.request.inputs,
                                        recent != nullptr ? &recent->inputs : nullptr)));
  }
  if (decides && probe_works && !result.wrote_to_itself) {
    Prober prober;
    DecideBatching(live->version, *live->batching, replica_, form, *probe, prober);
  }
}

void Execution::Answer(PredictCall& call, Values outputs) {
  absl::Status named = call.live_->version.interface.Present(*call.signature_, outputs);
  Count(call, named.ok() ? &outputs : nullptr);
  if (named.ok()) named = Interface::KeepWanted(*call.signature_, call.request.outputs, outputs);
  if (!named.ok()) {
    call.Finish(named);
    return;
  }
  const absl::Duration run_time = absl::Now() - started_;
  const bool more_soon =
      run_time < kQuickRun && (&call != calls_.back() || traffic_.queue.depth() > 0);
  call.Finish(
      PredictResponse{.outputs = std::move(outputs), .run_time = run_time, .more_soon = more_soon});
}

void Execution::Count(const PredictCall& call, const Values* outputs) const {
  if (has_state_) return call.Count(outputs, nullptr);
  call.Count(outputs, [this, &call] {
    return inputs_as_they_came_ != nullptr ? inputs_as_they_came_ : call.CopyInputs();
  });
}

}  // namespace torchd
