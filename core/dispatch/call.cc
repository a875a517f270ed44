#include "core/dispatch/call.h"

#include <algorithm>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

#include "core/base/text.h"
#include "core/dispatch/live_version.h"
#include "core/dispatch/request_log.h"
#include "core/version/batching.h"
#include "core/version/probes.h"

namespace torchd {

namespace {

constexpr int64_t kMicrosBetweenSamples = 1'000'000;

bool NeedsHistory(const Version& version) { return version.config->precision != Precision::kFp32; }

}  // namespace

size_t BytesIn(const Values& values) {
  size_t bytes = 0;
  for (const NamedValue& value : values) {
    if (value.tensor() != nullptr) bytes += value.tensor()->nbytes();
    if (const auto* text = std::get_if<std::string>(&value.value)) bytes += text->size();
  }
  return bytes;
}

void PredictCall::Finish(absl::StatusOr<PredictResponse> response) {
  if (is_part) {
    request.inputs.clear();
    live_.reset();
    Respond(std::move(response));
    return;
  }
  const int64_t number = live_->number();
  if (response.ok()) {
    if (absl::Status accepted = Accept(live_->version, *response); !accepted.ok())
      response = std::move(accepted);
  }
  const absl::Time now = absl::Now();
  observer().OnRequest(response.status().code(), now - arrival);
  if (!is_shadow_) {
    AddToTotals(response.ok(), now);
    Log(number, response.status(), now - arrival);
  }
  request.inputs.clear();
  live_.reset();
  auto on_answered = std::exchange(on_answered_, nullptr);
  if (!response.ok()) {
    Respond(Annotate(response.status(),
                     absl::StrCat("model ", Quote(request.model), " version ", number)));
    return;
  }
  response->version = number;
  if (on_answered == nullptr) {
    Respond(std::move(response));
  } else {
    Respond(response);
    std::move(on_answered)(*std::move(response));
  }
}

void PredictCall::AddToTotals(bool answered, absl::Time now) const {
  constexpr auto kRelaxed = std::memory_order_relaxed;
  VersionTotals& totals = live_->totals;
  totals.last_request_ms.store(absl::ToUnixMillis(now), kRelaxed);
  if (!answered) {
    totals.failed.fetch_add(1, kRelaxed);
    totals.failed_ns.fetch_add(absl::ToInt64Nanoseconds(now - arrival), kRelaxed);
    return;
  }
  const ModelConfig& config = *live_->version.config;
  const bool takes_batches = config.declared.max_batch_size > 0 || config.batching.max_size > 1;
  totals.answered.fetch_add(1, kRelaxed);
  totals.rows.fetch_add(takes_batches ? std::max<int64_t>(RowsOf(request.inputs), 1) : 1, kRelaxed);
  totals.queue_ns.fetch_add(absl::ToInt64Nanoseconds(started_ - arrival), kRelaxed);
  totals.run_ns.fetch_add(absl::ToInt64Nanoseconds(now - started_), kRelaxed);
}

void PredictCall::Log(int64_t version, const absl::Status& result, absl::Duration latency) const {
  if (ShouldLogRequest(result)) LogRequest({request.model, version, Id()}, result, latency);
}

void PredictCall::Count(const Values* outputs,
                        const std::function<std::shared_ptr<const Probe>()>& inputs) const {
  if (is_shadow_ || is_part) return;
  VersionTotals& totals = live_->totals;
  totals.ran.fetch_add(1, std::memory_order_relaxed);
  const Fault fault =
      outputs != nullptr ? static_cast<Fault>(FinitenessOf(*outputs)) : Fault::kError;
  const bool is_error = fault > (live_->version.has_masks ? Fault::kInfinity : Fault::kNone);
  if (is_error) totals.errors.fetch_add(1, std::memory_order_relaxed);
  if (is_error && outputs != nullptr) totals.non_finite.fetch_add(1, std::memory_order_relaxed);
  if (!live_->trial.active() || inputs == nullptr) return;
  Traffic& traffic = *live_->traffic;
  if (live_->trial.Record(fault, inputs, traffic.clock->TimeNow())) traffic.judge(live_);
}

std::atomic<int64_t>& PredictCall::SampledAt() const {
  return live_->sampled_at[signature_ - live_->version.interface.signatures().data()];
}

bool PredictCall::IsDueForSample() const {
  const Traffic& traffic = *live_->traffic;
  return !is_part && bytes <= kMaxKeptBytes && traffic.current_version == live_->number() &&
         (absl::ToUnixMicros(started_) - SampledAt() >= kMicrosBetweenSamples ||
          (NeedsHistory(live_->version) && !traffic.recent.has_full_history()));
}

void PredictCall::KeepSample(std::shared_ptr<const Probe> probe) const {
  SampledAt() = absl::ToUnixMicros(started_);
  if (probe == nullptr) return;
  if (NeedsHistory(live_->version)) live_->traffic->recent.AddToHistory(probe, bytes);
  live_->traffic->recent.Keep(std::move(probe));
}

std::shared_ptr<const Probe> PredictCall::CopyInputs(size_t max_items) const {
  const absl::StatusOr<MemoryBudget::Reservation> room = live_->version.budget->TryReserve(bytes);
  if (!room.ok()) return nullptr;
  absl::StatusOr<PlainValues> inputs = ToPlain(request.inputs);
  if (!inputs.ok()) return nullptr;
  std::erase_if(*inputs, [&](const NamedPlainValue& input) {
    size_t index = 0;
    return absl::SimpleAtoi(input.name.substr(input.name.find('.') + 1), &index) &&
           index >= max_items;
  });
  return std::make_shared<const Probe>(Probe{signature_->method, *std::move(inputs)});
}

ModelObserver& PredictCall::observer() const {
  static absl::NoDestructor<ModelObserver> deaf;
  return is_shadow_ ? *deaf : *live_->traffic->observer;
}

absl::Status PredictCall::Abandoned(absl::Time now) const {
  if (cancelled_.load(std::memory_order_relaxed)) return WhyAbandoned();
  if (now < std::min(request.deadline, request.start_by)) return absl::OkStatus();
  return absl::DeadlineExceededError("the deadline passed before the request could run");
}

absl::Status PredictCall::WhyAbandoned() const {
  // A client cancels when its own deadline passes, which the wire rounds up a little.
  if (cancelled_ && absl::Now() + absl::Milliseconds(20) < request.deadline)
    return absl::CancelledError("the request was cancelled");
  return absl::DeadlineExceededError("the deadline passed before the request was answered");
}

bool PredictCall::IsAbandoned() const {
  return cancelled_.load(std::memory_order_relaxed) || (is_shadow_ && *shadow_has_ended_) ||
         (request.deadline != absl::InfiniteFuture() && absl::Now() >= request.deadline);
}

}  // namespace torchd
