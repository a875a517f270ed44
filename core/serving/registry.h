// The engine's front door: the models, and the workers that serve them.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"

#include "core/serving/call.h"
#include "core/serving/dispatcher.h"
#include "core/serving/loader.h"
#include "core/serving/model.h"
#include "core/serving/stream.h"
#include "core/store/store.h"

namespace torchd {

// Thread-safe. The destructor finishes every call that was accepted.
// REQUIRES: `store` outlives it, and it outlives every Model, ModelStatus and Version that it
// hands out, and every Stream that it opens.
class Registry {
 public:
  struct Options {
    Dispatcher::Options workers;

    // Called once for each model, and once with "" for the requests that name no known model.
    std::function<std::shared_ptr<ModelObserver>(std::string_view model)> make_observer =
        [](std::string_view) { return std::make_shared<ModelObserver>(); };
  };

  Registry(Store& store, Options options);

  // The model of this name. A new one is loading, until Restore, Sync or Load says otherwise.
  absl::StatusOr<std::shared_ptr<Model>> FindOrAdd(const std::string& name);

  absl::StatusOr<std::shared_ptr<Model>> Find(std::string_view name) const;

  // In order of name.
  std::vector<std::shared_ptr<Model>> Models() const;

  // Never blocks, and never runs a model on the calling thread. The call responds exactly once.
  void Predict(PredictCall& call);

  // Instead of Predict, for a call that its front end could not decode: counts it and responds.
  void Refuse(PredictCall& call, const absl::Status& reason);

  // REQUIRES: Predict or Refuse has returned, and the call stays alive until this does.
  void Cancel(PredictCall& call) { dispatcher_.Cancel(call); }

  Store& store() { return loader_.store(); }

 private:
  void ContinueStream(PredictCall& call);

  const Options options_;
  const std::shared_ptr<ModelObserver> unknown_model_observer_;
  VersionLoader loader_;
  mutable absl::Mutex mutex_;
  std::map<std::string, std::shared_ptr<Model>, std::less<>> models_ ABSL_GUARDED_BY(mutex_);
  Dispatcher dispatcher_;
};

}  // namespace torchd
