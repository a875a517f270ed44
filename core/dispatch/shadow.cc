#include "core/dispatch/shadow.h"

#include <algorithm>
#include <cmath>

#include "absl/time/clock.h"

#include "core/base/status.h"
#include "core/tensor/convert.h"
#include "core/tensor/errors.h"
#include "core/version/answers.h"
#include "core/version/probes.h"

namespace torchd {
namespace {

// Past any of these a copy is dropped.
constexpr size_t kMaxCopies = 256;
constexpr size_t kMaxCopiedBytes = size_t{64} << 20U;
constexpr absl::Duration kMaxWait = absl::Seconds(10);

// A copy's deadline is twice kMaxWait, plus this many times the live request's run time.
constexpr int kMaxSlowdown = 100;

// The live model may write to its inputs.
absl::StatusOr<Values> DeepCopy(Values values) {
  for (NamedValue& value : values) {
    at::Tensor* tensor = value.tensor();
    if (tensor == nullptr) continue;
    ABSL_ASSIGN_OR_RETURN(const TensorType type, TypeOf(*tensor));
    ABSL_ASSIGN_OR_RETURN(*tensor, MakeTensor(type, [&](std::span<char> bytes) {
      BytesOf(Dense(*tensor)).copy(bytes.data(), bytes.size());
      return absl::OkStatus();
    }));
  }
  return values;
}

}  // namespace

// Once it is submitted, it deletes itself.
class Shadow::Copy final : public PredictCall {
 public:
  Copy(std::shared_ptr<Shadow> shadow, const PredictRequest& live, Values inputs)
      : shadow_(std::move(shadow)) {
    request = {.model = live.model,
               .method = live.method,
               .inputs = std::move(inputs),
               .outputs = live.outputs};
    ++shadow_->copies_;
    Hold(request.inputs);
  }
  Copy(const Copy&) = delete;
  Copy& operator=(const Copy&) = delete;
  ~Copy() override {
    --shadow_->copies_;
    shadow_->copied_bytes_ -= held_bytes_;
  }

  void Submit(PredictResponse live, Dispatcher& dispatcher) {
    live_ = std::move(live);
    Hold(live_.outputs);
    request.start_by = absl::Now() + kMaxWait;
    request.deadline = request.start_by + kMaxWait + (kMaxSlowdown * live_.run_time);
    dispatcher.Submit(*this, shadow_->version_);
  }

 private:
  void Hold(const Values& values) {
    held_bytes_ += BytesIn(values);
    shadow_->copied_bytes_ += BytesIn(values);
  }

  void Respond(absl::StatusOr<PredictResponse> response) override {
    const bool has_run = started_ != absl::Time() && started_ < request.start_by;
    if (has_run && absl::IsDeadlineExceeded(response.status()) && !shadow_->has_ended_)
      response = Internal("it was stopped, as it took far longer than the live one");
    // A task's counts of tokens would drown any change in its answer.
    if (response.ok() && shadow_->version_->version.interface.TaskOf(request.method) != nullptr) {
      for (Values* outputs : {&response->outputs, &live_.outputs})
        outputs->resize(std::min<size_t>(outputs->size(), 1));
    }
    shadow_->Record(response, live_);
    delete this;
  }

  const std::shared_ptr<Shadow> shadow_;
  PredictResponse live_;
  size_t held_bytes_ = 0;
};

void Shadow::MaybeCopy(PredictCall& live, Dispatcher& dispatcher) {
  if (!split_.Takes(percent_)) return;
  absl::StatusOr<Values> inputs = absl::CancelledError();
  if (copies_ < kMaxCopies && copied_bytes_ < kMaxCopiedBytes)
    inputs = DeepCopy(live.request.inputs);
  if (!inputs.ok()) {
    Record(absl::CancelledError(), {});
    return;
  }
  auto copy = std::make_unique<Copy>(shared_from_this(), live.request, *std::move(inputs));
  copy->is_shadow_ = true;
  copy->shadow_has_ended_ = &has_ended_;
  live.on_answered_ = [copy = std::move(copy), &dispatcher](PredictResponse answer) mutable {
    copy.release()->Submit(std::move(answer), dispatcher);
  };
}

ShadowReport Shadow::Report() const {
  const absl::MutexLock lock(mutex_);
  return report_;
}

void Shadow::Record(const absl::StatusOr<PredictResponse>& response, const PredictResponse& live) {
  absl::Status failure = response.status();
  std::optional<Distance> distance;
  if (failure.ok()) {
    failure = CatchErrors([&] {
      if (FinitenessOf(response->outputs) > FinitenessOf(live.outputs))
        return Internal("its outputs have NaN or an infinity, unlike the live ones");
      distance = DistanceBetween(live.outputs, response->outputs);
      return absl::OkStatus();
    });
  }
  // A change from all zeros has no finite relative size, so it counts as 1.
  const double relative = !distance                             ? 0
                          : std::isfinite(distance->relative()) ? distance->relative()
                                                                : 1;
  ShadowResult result = distance ? ShadowResult::kCompared : ShadowResult::kMismatched;
  if (!failure.ok()) {
    const bool never_ran = absl::IsCancelled(failure) || absl::IsDeadlineExceeded(failure);
    result = never_ran ? ShadowResult::kDropped : ShadowResult::kFailed;
  }
  version_->traffic->observer->OnShadow(
      result, failure.ok() ? response->run_time : absl::ZeroDuration(), relative);

  const absl::MutexLock lock(mutex_);
  ++report_.counts[static_cast<size_t>(result)];
  if (result == ShadowResult::kFailed) report_.last_error = failure.message();
  if (!failure.ok()) return;
  report_.run_time += response->run_time;
  report_.live_run_time += live.run_time;
  if (!distance) return;
  report_.largest_change = std::max(report_.largest_change, distance->largest());
  report_.largest_relative_change = std::max(report_.largest_relative_change, relative);
  report_.total_relative_change += relative;
}

}  // namespace torchd
