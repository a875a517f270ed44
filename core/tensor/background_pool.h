#pragma once

#include <cstddef>
#include <deque>
#include <string>
#include <thread>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/synchronization/mutex.h"

namespace torchd {

// Low-priority threads for work that may block. Threads start on demand, and all but one exit when
// idle. Thread-safe. The destructor runs the remaining tasks.
class BackgroundPool {
 public:
  using Task = absl::AnyInvocable<void() &&>;

  // `name` shows in top and gdb, up to 15 characters.
  BackgroundPool(std::string name, size_t max_threads)
      : name_(std::move(name)), max_threads_(max_threads) {}
  BackgroundPool(const BackgroundPool&) = delete;
  BackgroundPool& operator=(const BackgroundPool&) = delete;
  ~BackgroundPool();

  // Queues the task if every thread is busy.
  void Post(Task task);

  // Drops the task and returns false if every thread is busy.
  bool TryStart(Task task);

 private:
  void Add(Task task) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Work();
  // Removes the calling thread from the pool, for the next idle thread to join.
  void Retire() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::string name_;
  const size_t max_threads_;
  absl::Mutex mutex_;
  absl::CondVar changed_;
  std::deque<Task> tasks_ ABSL_GUARDED_BY(mutex_);
  size_t unfinished_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::thread> threads_ ABSL_GUARDED_BY(mutex_);
  std::thread retired_ ABSL_GUARDED_BY(mutex_);  // the last to end, which no one has joined
};

}  // namespace torchd
