// One request to a task, spread over the preparers and the workers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>

#include "absl/synchronization/mutex.h"

#include "core/dispatch/call.h"
#include "core/processing/task.h"

namespace torchd {

class TaskCalls;

// Each text or image becomes a part: a request of one row for the module's default method, which
// the Scheduler batches with any others. Only enough parts to keep the workers busy exist at a
// time. So a large request takes little memory, and a small one does not wait for all of it.
//
// Thread-safe. The request is finished once no preparer and no part is left.
class TaskCall : public std::enable_shared_from_this<TaskCall> {
 public:
  TaskCall(TaskCalls& owner, PredictCall& call, std::unique_ptr<TaskRun> run);
  ~TaskCall();

  // Starts preparers if there is work and room for them, or finishes the request if it is done.
  void Advance();

  // Cancels the parts. The request fails with the first reason that it is given.
  void Stop(const absl::Status& reason);

 private:
  class Part;

  // One turn on a preparer's thread.
  void Prepare();
  // Null if the item needs no run.
  absl::StatusOr<std::shared_ptr<Part>> MakePart(size_t index);
  void Take(Part& part, const absl::StatusOr<PredictResponse>& response);
  void Finish(const absl::Status& failure);
  bool HasRoomForPart() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  TaskCalls& owner_;
  PredictCall& call_;
  std::unique_ptr<TaskRun> run_;
  const size_t size_;
  const int64_t max_load_;

  absl::Mutex mutex_;
  size_t next_ ABSL_GUARDED_BY(mutex_) = 0;   // the first item that no preparer has taken
  size_t turns_ ABSL_GUARDED_BY(mutex_) = 0;  // posted, and not ended
  bool is_slow_to_prepare_ ABSL_GUARDED_BY(mutex_) = false;
  std::map<size_t, std::shared_ptr<Part>> parts_ ABSL_GUARDED_BY(mutex_);  // not answered yet
  int64_t load_ ABSL_GUARDED_BY(mutex_) = 0;  // of the parts, in tokens
  absl::Time started_ ABSL_GUARDED_BY(mutex_) = absl::InfiniteFuture();
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  bool is_finished_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace torchd
