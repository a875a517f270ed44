// The one request type that every front end translates to and from.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/time/time.h"

#include "core/base/status.h"
#include "core/dispatch/observer.h"
#include "core/dispatch/scheduler.h"
#include "core/module/signature.h"
#include "core/module/value.h"

namespace torchd {

class Stream;
class TaskCall;
struct LiveVersion;
struct Probe;
struct Version;

inline constexpr size_t kMaxInputs = 4096;
// Requests are copied and run again to check versions and batching. Larger ones cost too much.
inline constexpr size_t kMaxKeptBytes = size_t{16} << 20U;

// Marks a failure of the model's own run.
inline constexpr StatusTag kModelFailed("torchd/model-failed");

struct PredictRequest {
  std::string model;
  int64_t version = 0;               // 0 means the current version
  std::string label;                 // instead of a number
  std::string routing_key;           // requests with the same key stay on one side of a canary
  std::string method;                // if empty, see Interface::MethodFor
  Values inputs;                     // the model may write to them
  std::vector<std::string> outputs;  // see IsWanted
  absl::Time deadline = absl::InfiniteFuture();
  absl::Time start_by = absl::InfiniteFuture();  // unlike `deadline`, never stops a run
  int32_t priority = 0;  // among the model's requests; the highest goes first

  // If the stream is already open, `model`, `version` and `label` may be left out.
  Stream* stream = nullptr;
};

struct PredictResponse {
  int64_t version = 0;
  Values outputs;  // tensors are dense and on the CPU, and share nothing with the model

  absl::Duration run_time;

  // Another response is likely to follow at once, so a front end may send the two together.
  bool more_soon = false;
};

// The size of the tensors and strings.
size_t BytesIn(const Values& values);

// A front end derives from this, fills in `request`, and passes it to Registry::Predict.
class PredictCall : private Job {
 public:
  PredictCall() = default;
  PredictCall(const PredictCall&) = delete;
  PredictCall& operator=(const PredictCall&) = delete;
  virtual ~PredictCall() = default;

  PredictRequest request;

 protected:
  // Called once the version is chosen, and before the inputs are checked against it. A front end
  // whose protocol lacks some value types converts its inputs here. Not called for stream requests.
  virtual absl::Status Adapt(const Version& /*version*/) { return absl::OkStatus(); }

  // Called with the response before it is counted, so that a response which the front end cannot
  // send is counted and logged as a failure. Must not block.
  virtual absl::Status Accept(const Version& /*version*/, const PredictResponse& /*response*/) {
    return absl::OkStatus();
  }

  // The client's id for the request. Never called after Respond.
  virtual std::string Id() const { return ""; }

  // Called exactly once, on any thread, and must not block. It may destroy the call.
  virtual void Respond(absl::StatusOr<PredictResponse> response) = 0;

 private:
  friend class Dispatcher;
  friend class Execution;
  friend class Registry;
  friend class Shadow;
  friend class TaskCall;
  friend class TaskCalls;

  // Counts and logs the call, releases its inputs and version, and responds.
  void Finish(absl::StatusOr<PredictResponse> response);

  void AddToTotals(bool answered, absl::Time now) const;
  void Log(int64_t version, const absl::Status& result, absl::Duration latency) const;

  // Counts a request that reached the model, for the version and for its trial. `outputs` is null
  // if the run failed. `inputs` gives the inputs as they came; it is null if a trial cannot use
  // them.
  void Count(const Values* outputs,
             const std::function<std::shared_ptr<const Probe>()>& inputs) const;

  // About once a second for each method, the current version copies a request to Traffic::recent,
  // for testing new versions.
  bool IsDueForSample() const;
  void KeepSample(std::shared_ptr<const Probe> probe) const;
  std::atomic<int64_t>& SampledAt() const;
  // A copy of the inputs, with the first `max_items` of each of a task's lists; null if that fails.
  std::shared_ptr<const Probe> CopyInputs(size_t max_items = SIZE_MAX) const;

  // A shadow is kept out of the model's own metrics.
  ModelObserver& observer() const;

  // Fails if the call was cancelled, or it is too late to start it.
  absl::Status Abandoned(absl::Time now) const;

  // Whether nobody is waiting any more for the result of a run in progress.
  bool IsAbandoned() const;

  // REQUIRES: IsAbandoned.
  absl::Status WhyAbandoned() const;

  std::shared_ptr<LiveVersion> live_;
  const Signature* signature_ = nullptr;
  std::vector<std::string> wanted_;  // request.outputs, as the module names them
  std::weak_ptr<TaskCall> task_;     // if the method is a task
  absl::Time started_;               // when the call's run started
  std::string form_;                 // empty if the call cannot be batched
  std::atomic<bool> cancelled_ = false;
  bool is_shadow_ = false;
  const std::atomic<bool>* shadow_has_ended_ = nullptr;
  absl::AnyInvocable<void(PredictResponse) &&> on_answered_;  // gets a copy, after Respond
};

}  // namespace torchd
