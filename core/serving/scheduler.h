// Decides which waiting requests run next, and together. It has no threads, lock or clock.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"

namespace torchd {

class Queue;

// A request, as the scheduler sees it.
struct Job {
  Queue* queue = nullptr;
  size_t max_queue = 1;
  size_t bytes = 0;
  absl::Time arrival;

  // Jobs of one queue with the same key, if it is not empty, can share a batch.
  std::string batch_key;
  int64_t rows = 1;
  int64_t max_rows = 1;
  absl::Duration max_wait;

  bool waiting = false;  // the scheduler's own
};

// One model's waiting jobs.
class Queue {
 public:
  // Thread-safe.
  size_t depth() const { return depth_.load(std::memory_order_relaxed); }

 private:
  friend class Scheduler;

  std::deque<Job*> jobs_;
  std::atomic<size_t> depth_ = 0;
  absl::Duration used_;
};

// Fair by time: of the queues with work, the one that has used the workers least goes next. Within
// a queue the oldest batch that is due goes first. Not thread-safe. Jobs and queues stay alive
// while they wait.
class Scheduler {
 public:
  explicit Scheduler(size_t max_bytes) : max_bytes_(max_bytes) {}

  // RESOURCE_EXHAUSTED past the queue's bound, or the bound on all queues' bytes.
  absl::Status Add(Job& job);

  // Returns false if the job is not waiting.
  bool Remove(Job& job);

  // Moves the next batch into `batch`. If none is due, returns when one will be.
  absl::Time Take(absl::Time now, std::vector<Job*>& batch);

  static void Charge(Queue& queue, absl::Duration time) { queue.used_ += time; }

  bool empty() const { return active_.empty(); }

 private:
  // The job that leads the first batch that is due. With none, lowers `earliest` to when one is.
  static Job* FirstDue(const Queue& queue, absl::Time now, absl::Time& earliest);
  void Forget(Job& job);

  const size_t max_bytes_;
  size_t bytes_ = 0;
  std::vector<Queue*> active_;
  absl::Duration floor_;  // the usage of the queue last served; an idle queue saves up no credit
};

}  // namespace torchd
