// Publishes what a model serves, and picks each request's version from that.

#pragma once

#include <memory>

#include "absl/synchronization/mutex.h"

#include "core/base/status.h"
#include "core/dispatch/call.h"
#include "core/rollout/split.h"
#include "core/serving/model_status.h"

namespace torchd {

struct Route {
  std::shared_ptr<LiveVersion> version;
  std::shared_ptr<Shadow> shadow;  // null if the request is not to be copied
};

// Thread-safe, except that calls to Publish must not overlap. No method waits for a change.
class Router {
 public:
  Router(Traffic& traffic, ModelState state)
      : traffic_(traffic), status_(std::make_shared<ModelStatus>(ModelStatus{.state = state})) {}

  std::shared_ptr<const ModelStatus> status() const;
  absl::StatusOr<Route> RouteFor(const PredictRequest& request) const;

  // Every later request is routed by `next`. Also starts and ends the shadow and the trials.
  void Publish(ModelStatus next);

 private:
  Traffic& traffic_;
  mutable EvenSplit canary_split_;
  mutable absl::Mutex mutex_;  // held only to copy or replace the pointer
  std::shared_ptr<const ModelStatus> status_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace torchd
