// The one pool of workers that serves all models.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"

#include "core/dispatch/call.h"
#include "core/dispatch/idle_cores.h"
#include "core/dispatch/observer.h"
#include "core/dispatch/scheduler.h"
#include "core/dispatch/task_calls.h"

namespace torchd {

// Thread-safe. The destructor finishes every call that was accepted.
class Dispatcher {
 public:
  struct Options {
    int workers = 1;
    int threads_per_worker = 1;
    size_t max_queued_bytes = size_t{1} << 30U;
    size_t max_pooled_bytes = size_t{256} << 20U;  // idle buffers, over all workers
    int threads_when_alone = 0;  // for a run that overlaps no other; 0 for no more than usual
    // Extra workers. While all the regular workers are in long runs, a spare serves a model that
    // has requests waiting and none running.
    int spare_workers = 0;
  };

  explicit Dispatcher(const Options& options);
  Dispatcher(const Dispatcher&) = delete;
  Dispatcher& operator=(const Dispatcher&) = delete;
  ~Dispatcher();

  // Checks the call against `version` and queues it, or finishes it with the reason. Never blocks.
  void Submit(PredictCall& call, std::shared_ptr<LiveVersion> version);

  // The same for the parts of a TaskCall. They are queued together, so that they can share batches.
  void SubmitParts(std::span<PredictCall* const> parts,
                   const std::shared_ptr<LiveVersion>& version);

  // Finishes the call now if it is still waiting. A run stops once all its calls are abandoned.
  void Cancel(PredictCall& call);

  // Starts a spare worker if one is needed, and fits the queues to the memory that is left for
  // requests. To be called several times a second, by one thread.
  void Tend(int64_t room_for_requests);

  static void Refuse(PredictCall& call, ModelObserver& observer, const absl::Status& reason);
  static void Refuse(PredictCall& call, std::shared_ptr<LiveVersion> version,
                     const absl::Status& reason);

 private:
  // Checks the call, and fills in its Job.
  static absl::Status Check(PredictCall& call);
  static void SetBatching(PredictCall& call);
  // Queues the calls, or finishes them with the reason.
  void Enqueue(std::span<PredictCall* const> calls);
  void Work(size_t worker);

  // Waits for a batch; returns false when it is time to stop.
  bool Next(size_t worker, std::vector<Job*>& batch) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Whether each of the first `count` workers is in a long run, or is a spare that has not started.
  bool AreHeld(size_t count, absl::Time now) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  const Options options_;
  IdleCores idle_cores_;
  absl::Mutex mutex_;
  absl::CondVar work_arrived_;
  Scheduler scheduler_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  int running_shadows_ ABSL_GUARDED_BY(mutex_) = 0;
  // When each worker's run began. InfiniteFuture means idle, and InfinitePast means that the
  // worker's thread is not running. The spares come last.
  std::vector<absl::Time> busy_since_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::thread> workers_;
  TaskCalls tasks_;
};

}  // namespace torchd
