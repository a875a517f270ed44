// The one request type that every front end translates to and from.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "core/dispatch/observer.h"
#include "core/dispatch/scheduler.h"
#include "core/module/signature.h"
#include "core/module/value.h"

namespace torchd {

class Stream;
struct LiveVersion;
struct Version;

inline constexpr size_t kMaxInputs = 4096;

struct PredictRequest {
  std::string model;
  int64_t version = 0;      // 0 is the current one
  std::string label;        // instead of a number
  std::string routing_key;  // requests with the same one stay on one side of a canary
  std::string method;       // empty is the config's
  Values inputs;            // the model may write to them
  absl::Time deadline = absl::InfiniteFuture();
  absl::Time start_by = absl::InfiniteFuture();  // unlike the deadline, it stops no run
  int32_t priority = 0;  // among the model's requests; the highest goes first

  // If it is open already, `model`, `version` and `label` may be left out.
  Stream* stream = nullptr;
};

struct PredictResponse {
  int64_t version = 0;
  Values outputs;  // tensors are dense and on the CPU, and share nothing with the model

  absl::Duration run_time;

  // Another response is likely to follow at once, so a front end may send the two together.
  bool more_soon = false;
};

// A front end derives from this, fills in `request`, and passes it to Registry::Predict.
class PredictCall : private Job {
 public:
  PredictCall() = default;
  PredictCall(const PredictCall&) = delete;
  PredictCall& operator=(const PredictCall&) = delete;
  virtual ~PredictCall() = default;

  PredictRequest request;

 protected:
  // Called once the version is chosen, and before the inputs are checked against it: a front end
  // that lacks some types of value can now tell which were meant. A stream's requests skip it.
  virtual absl::Status Adapt(const Version& /*version*/) { return absl::OkStatus(); }

  // Called with an answer before it is counted, so that one which the front end cannot send counts
  // and is logged as a failure. Must not block.
  virtual absl::Status Accept(const Version& /*version*/, const PredictResponse& /*response*/) {
    return absl::OkStatus();
  }

  // The client's name for the request. Asked for only before Respond.
  virtual std::string Id() const { return ""; }

  // Called exactly once, on any thread, and must not block. It may destroy the call.
  virtual void Respond(absl::StatusOr<PredictResponse> response) = 0;

 private:
  friend class Dispatcher;
  friend class Execution;
  friend class Registry;
  friend class Shadow;

  // Reports the call, lets go of its inputs and version, and responds.
  void Finish(absl::StatusOr<PredictResponse> response);

  void AddToTotals(bool answered, absl::Time now) const;
  void Log(int64_t version, const absl::Status& result, absl::Duration latency) const;

  // A shadow is kept out of the model's own metrics.
  ModelObserver& observer() const;

  // Why the call should not run now, if it should not.
  absl::Status Abandoned(absl::Time now) const;

  // Whether a run that has started is in vain.
  bool IsAbandoned() const;

  // REQUIRES: IsAbandoned.
  absl::Status WhyAbandoned() const;

  std::shared_ptr<LiveVersion> live_;
  const Signature* signature_ = nullptr;
  absl::Time started_;  // when its run did
  std::string form_;    // empty if the call cannot be batched
  std::atomic<bool> cancelled_ = false;
  bool is_shadow_ = false;
  const std::atomic<bool>* shadow_has_ended_ = nullptr;
  absl::AnyInvocable<void(PredictResponse) &&> on_answered_;  // gets a copy, after the caller
};

}  // namespace torchd
