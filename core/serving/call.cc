#include "core/serving/call.h"

#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

#include "core/format/text.h"
#include "core/serving/version.h"

namespace torchd {

void PredictCall::Finish(absl::StatusOr<PredictResponse> response) {
  const int64_t number = version_->record.number;
  observer().OnRequest(response.status().code(), absl::Now() - arrival);
  request.inputs.clear();
  version_.reset();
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

ModelObserver& PredictCall::observer() const {
  static absl::NoDestructor<ModelObserver> deaf;
  return is_shadow_ ? *deaf : *version_->traffic->observer;
}

absl::Status PredictCall::Abandoned(absl::Time now) const {
  // A client cancels when its own deadline passes, which the wire rounds up a little.
  const bool cancelled = cancelled_.load(std::memory_order_relaxed);
  if (now + (cancelled ? absl::Milliseconds(20) : absl::ZeroDuration()) >= request.deadline) {
    return absl::DeadlineExceededError("the deadline passed before the request could run");
  }
  return cancelled ? absl::CancelledError("the request was cancelled") : absl::OkStatus();
}

}  // namespace torchd
