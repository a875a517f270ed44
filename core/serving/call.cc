#include "core/serving/call.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

#include "core/format/text.h"
#include "core/serving/version.h"

namespace torchd {

void PredictCall::Finish(absl::StatusOr<Values> outputs, bool more_soon) {
  const int64_t number = version_->record.number;
  version_->traffic->observer->OnRequest(outputs.status().code(), absl::Now() - arrival);
  request.inputs.clear();
  version_.reset();
  if (outputs.ok()) {
    Respond(
        PredictResponse{.version = number, .outputs = *std::move(outputs), .more_soon = more_soon});
  } else {
    Respond(Annotate(outputs.status(),
                     absl::StrCat("model ", Quote(request.model), " version ", number)));
  }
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
