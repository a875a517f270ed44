// The requests to tasks that are being answered.
#pragma once

#include <atomic>
#include <cstddef>
#include <list>
#include <map>
#include <memory>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"

#include "core/dispatch/call.h"
#include "core/dispatch/preparers.h"

namespace torchd {

class Dispatcher;
struct Task;

// Bounds the requests as the Scheduler bounds the others: by each model's max_queue, and by their
// bytes. Thread-safe.
class TaskCalls {
 public:
  TaskCalls(Dispatcher& dispatcher, int workers, int threads, size_t max_bytes)
      : dispatcher_(dispatcher), workers_(workers), max_bytes_(max_bytes), preparers_(threads) {}

  // If this succeeds, the call will be finished. REQUIRES: Dispatcher has checked the call.
  absl::Status Start(PredictCall& call, const Task& task);

  // Refuses new calls, and waits for the others to be finished.
  void Close();

  void set_max_bytes(size_t bytes) { max_bytes_ = bytes; }

 private:
  friend class TaskCall;

  struct Open {
    std::shared_ptr<TaskCall> call;
    int32_t priority;
    size_t bytes;
  };

  // A TaskCall calls this before it finishes its request.
  void Remove(const Queue* queue, const TaskCall& call);

  Dispatcher& dispatcher_;
  const int workers_;
  std::atomic<size_t> max_bytes_;
  absl::Mutex mutex_;
  std::map<const Queue*, std::list<Open>> open_ ABSL_GUARDED_BY(mutex_);  // the oldest first
  size_t bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  bool is_closed_ ABSL_GUARDED_BY(mutex_) = false;
  Preparers preparers_;
};

}  // namespace torchd
