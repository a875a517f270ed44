// The engine's entry point: the models, and the workers that serve them.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/synchronization/mutex.h"

#include "core/base/status.h"
#include "core/dispatch/call.h"
#include "core/dispatch/dispatcher.h"
#include "core/dispatch/stream.h"
#include "core/serving/model.h"
#include "core/store/store.h"

namespace torchd {

// Thread-safe. The destructor finishes every call that was accepted.
// REQUIRES: `store` outlives the registry. The registry outlives every Model, ModelStatus and
// LiveVersion that it hands out, and every Stream that it opens.
class Registry {
 public:
  struct Options {
    Dispatcher::Options workers;

    // Called once for each model, and once with "" for the requests that name no known model.
    std::function<std::shared_ptr<ModelObserver>(std::string_view model)> make_observer =
        [](std::string_view) { return std::make_shared<ModelObserver>(); };

    VersionHost::Options versions;
    // For the history's times, retention, trials and retries. Deadlines are in real time.
    absl::Clock* clock = &absl::Clock::GetRealClock();
  };

  Registry(Store& store, Options options);

  // The model of this name. A new one is in `state`, until it is restored or changed.
  absl::StatusOr<std::shared_ptr<Model>> FindOrAdd(const std::string& name,
                                                   ModelState state = ModelState::kLoading);

  // An absent model (see ModelState::kAbsent) is found only with `even_deleted`.
  absl::StatusOr<std::shared_ptr<Model>> Find(std::string_view name,
                                              bool even_deleted = false) const;

  bool Has(std::string_view name) const;
  // As Find, for a change that a person asks for. Refuses if the store cannot be changed now, and
  // looks in the store for a model that this daemon has not heard of yet. Blocks.
  absl::StatusOr<std::shared_ptr<Model>> FindToChange(const std::string& name,
                                                      bool even_deleted = false);

  // Commits a change to a model that need not exist. A new model appears only if that succeeds.
  absl::StatusOr<ChangeResult> Create(const std::string& name, const Change& change,
                                      const ChangeOptions& options);

  // Lets the model's files be loaded again, though they crashed a daemon.
  void ForgiveCrashes(const std::string& name) const { host_.crashes().Forgive(name); }

  // In order of name.
  std::vector<std::shared_ptr<Model>> Models(bool even_deleted = false) const;

  // Never blocks, and never runs a model on the calling thread. The call responds exactly once.
  void Predict(PredictCall& call);

  // Instead of Predict, for a call that its front end could not decode: counts it and responds.
  void Refuse(PredictCall& call, const absl::Status& reason);

  // Like Refuse, for an unauthorised caller. The caller learns nothing about the models, and the
  // call counts in no model's metrics.
  void Deny(PredictCall& call, const absl::Status& reason);

  // REQUIRES: Predict or Refuse has returned, and the call stays alive until this does.
  void Cancel(PredictCall& call) { dispatcher_.Cancel(call); }

  // Starts to remove the versions that have expired since their model's last change, measures the
  // memory that is left, and tends the workers. To be called several times a second, by one thread.
  void Tend();

  absl::Clock& clock() const { return *options_.clock; }
  EventFeed& events() { return events_; }
  const ModelObserver& unknown_model_observer() const { return *unknown_model_observer_; }
  Store& store() const { return store_; }
  Census& census() { return host_.census(); }
  MemoryBudget& budget() { return host_.budget(); }
  HeadStarts& head_starts() { return host_.head_starts(); }
  const Census& census() const { return host_.census(); }

 private:
  std::shared_ptr<Model> Lookup(std::string_view name) const;
  void ContinueStream(PredictCall& call);

  const Options options_;
  const std::shared_ptr<ModelObserver> unknown_model_observer_;
  Store& store_;
  VersionHost host_;
  EventFeed events_;
  mutable absl::Mutex mutex_;
  std::map<std::string, std::shared_ptr<Model>, std::less<>> models_ ABSL_GUARDED_BY(mutex_);
  BackgroundPool judges_{"torchd-judge", 4};
  BackgroundPool pruners_{"torchd-pruner", 2};
  BackgroundPool housekeepers_{"torchd-tidy", 2};
  Dispatcher dispatcher_;
};

}  // namespace torchd
