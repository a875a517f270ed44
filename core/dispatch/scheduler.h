// Decides which waiting requests run next, and together. It has no threads, lock or clock.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "absl/time/time.h"

#include "core/base/status.h"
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
  int64_t length = 0;  // a batch is padded to its longest job; 0 if padding is free

  int64_t tokens = 0;  // 0 unless the job is text
  int64_t max_tokens = INT64_MAX;

  bool is_part = false;     // of a request that is counted against max_queue elsewhere
  int32_t priority = 0;     // within its queue, the highest goes first
  bool must_run = false;    // never evicted once it is queued
  int64_t max_workers = 0;  // the most that may run this queue's jobs at once; 0 is no limit

  absl::Time due = absl::InfiniteFuture();  // an answer after this is of no use

  bool waiting = false;  // set by the scheduler
};

// One model's waiting jobs.
class Queue {
 public:
  Queue() = default;

  // A background queue's jobs run only when no other job is due. The scheduler does not bound such
  // a queue, so whoever adds the jobs must.
  explicit Queue(bool is_background) : is_background_(is_background) {}

  bool is_background() const { return is_background_; }

  // Thread-safe.
  size_t depth() const { return depth_.load(std::memory_order_relaxed); }

 private:
  friend class Scheduler;

  const bool is_background_ = false;
  std::deque<Job*> jobs_;  // by priority, and then by age
  size_t bytes_ = 0;
  size_t parts_ = 0;
  int64_t tokens_ = 0;
  int64_t running_ = 0;  // batches
  std::atomic<size_t> depth_ = 0;
  absl::Duration used_;
  BacklogPace pace_;
};

// The refusals for lack of room.
absl::Status QueueIsFull(size_t max_queue);
absl::Status TooManyBytesWaiting(size_t max_bytes);
absl::Status GaveWay();

// Shares the workers fairly by time: of the queues with work, the one that has used the least
// worker time goes next. Within a queue, the first batch that is due goes first. Not thread-safe.
// REQUIRES: a waiting job and its queue stay alive.
class Scheduler {
 public:
  explicit Scheduler(size_t max_bytes) : max_bytes_(max_bytes) {}

  // Queues the job. Returns RESOURCE_EXHAUSTED if its queue is full, if all queues together hold
  // too many bytes, or if the backlog would make the job miss its deadline.
  //
  // To make room, Add first moves other jobs to `evicted`: lower-priority jobs of the same queue,
  // or the last jobs of a queue that holds more bytes. So a flood on one model cannot lock out
  // another. If the job is refused, nothing is evicted.
  absl::Status Add(Job& job, std::vector<Job*>& evicted);

  // Returns false if the job is not waiting.
  bool Remove(Job& job);

  // Moves the next batch into `batch`. If none is due, returns when one will be. With
  // `only_unserved`, skips queues that already have a batch running. A batch of texts leaves a
  // share of the queue to each of the other `idle_workers`.
  absl::Time Take(absl::Time now, std::vector<Job*>& batch, bool allow_background = true,
                  bool only_unserved = false, int64_t idle_workers = 1);

  // Whether some model has jobs waiting and none running.
  bool HasUnserved() const;

  void set_max_bytes(size_t bytes) { max_bytes_ = bytes; }

  // Call once for each batch from Take, after it has run.
  static void Charge(Queue& queue, absl::Duration time) {
    queue.used_ += time;
    --queue.running_;
  }

  bool empty() const { return active_.empty(); }

 private:
  // The first job of the first batch that is due. If no batch is due, returns null and lowers
  // `earliest` to the time when one will be.
  static Job* FirstDue(const Queue& queue, absl::Time now, absl::Time& earliest);
  // `tokens` is how many more the batch may take.
  static void FillBatch(std::deque<Job*>& jobs, int64_t tokens, std::vector<Job*>& batch);
  static void FillPaddedBatch(std::deque<Job*>& jobs, int64_t tokens, std::vector<Job*>& batch);

  static absl::Status CheckInTime(const Job& job);

  // The job that should give way to `job`; null if there is none.
  Job* VictimFor(const Job& job, bool for_bytes) const;
  absl::Status MakeRoom(const Job& job, std::vector<Job*>& evicted);
  void Insert(Job& job, size_t position);
  void Forget(Job& job);

  size_t max_bytes_;
  size_t bytes_ = 0;
  std::vector<Queue*> active_;
  // The time used by the foreground queue, and by the background queue, that was served last. A
  // queue that becomes active is raised to its floor, so that it earns no credit while idle.
  std::array<absl::Duration, 2> floors_;
};

}  // namespace torchd
