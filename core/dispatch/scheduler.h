// Decides which waiting requests run next, and together. It has no threads, lock or clock.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"

#include "core/dispatch/backlog.h"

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
  int64_t length = 0;  // a batch is padded to its longest; 0 if that costs nothing

  int32_t priority = 0;     // within its queue, the highest goes first
  bool must_run = false;    // once it is queued, it does not give way to another
  int64_t max_workers = 0;  // that may run its queue's jobs at once; 0 is no limit

  absl::Time due = absl::InfiniteFuture();  // an answer after this is of no use

  bool waiting = false;  // the scheduler's own
};

// One model's waiting jobs.
class Queue {
 public:
  Queue() = default;

  // Its jobs run only when no other is due. They have no bounds here: their source must keep some.
  explicit Queue(bool is_background) : is_background_(is_background) {}

  bool is_background() const { return is_background_; }

  // Thread-safe.
  size_t depth() const { return depth_.load(std::memory_order_relaxed); }

 private:
  friend class Scheduler;

  const bool is_background_ = false;
  std::deque<Job*> jobs_;  // by priority, and then by age
  size_t bytes_ = 0;
  int64_t running_ = 0;  // batches
  std::atomic<size_t> depth_ = 0;
  absl::Duration used_;
  BacklogPace pace_;
};

// Fair by time: of the queues with work, the one that has used the workers least goes next. Within
// a queue the first batch that is due goes first. Not thread-safe. Jobs and queues stay alive
// while they wait.
class Scheduler {
 public:
  explicit Scheduler(size_t max_bytes) : max_bytes_(max_bytes) {}

  // RESOURCE_EXHAUSTED past the queue's bound, or the bound on all queues' bytes. To make room it
  // moves to `evicted` the last jobs of its own queue, if they have a lower priority, or of a queue
  // that holds more bytes: so a flood on one model cannot keep another's requests out.
  // It also refuses a job that the backlog would make late. A job that is refused evicts nothing.
  absl::Status Add(Job& job, std::vector<Job*>& evicted);

  // Returns false if the job is not waiting.
  bool Remove(Job& job);

  // Moves the next batch into `batch`. If none is due, returns when one will be.
  absl::Time Take(absl::Time now, std::vector<Job*>& batch, bool allow_background = true,
                  bool only_unserved = false);

  // Whether a model has jobs that wait, and none that runs.
  bool HasUnserved() const;

  void set_max_bytes(size_t bytes) { max_bytes_ = bytes; }

  // For each batch that was taken, when it has run.
  static void Charge(Queue& queue, absl::Duration time) {
    queue.used_ += time;
    --queue.running_;
  }

  bool empty() const { return active_.empty(); }

 private:
  // The job that leads the first batch that is due. With none, lowers `earliest` to when one is.
  static Job* FirstDue(const Queue& queue, absl::Time now, absl::Time& earliest);
  static void FillBatch(std::deque<Job*>& jobs, std::vector<Job*>& batch);
  static void FillPaddedBatch(std::deque<Job*>& jobs, std::vector<Job*>& batch);

  static absl::Status CheckInTime(const Job& job);

  // The job that should give way to `job`; null if there is none.
  Job* VictimFor(const Job& job, bool for_bytes) const;
  absl::Status MakeRoom(const Job& job, std::vector<Job*>& evicted);
  void Insert(Job& job, size_t position);
  void Forget(Job& job);

  size_t max_bytes_;
  size_t bytes_ = 0;
  std::vector<Queue*> active_;
  // The usage of the queue last served, and of the background one: an idle queue saves no credit.
  std::array<absl::Duration, 2> floors_;
};

}  // namespace torchd
