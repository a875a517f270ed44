// The threads that tokenize texts and decode images, before a request joins its model's queue.
#pragma once

#include <cstdint>
#include <memory>
#include <thread>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/synchronization/mutex.h"

#include "core/dispatch/scheduler.h"
#include "core/dispatch/traffic.h"

namespace torchd {

// The models share the threads fairly by time. Thread-safe. The destructor runs the remaining work.
class Preparers {
 public:
  explicit Preparers(int threads);
  Preparers(const Preparers&) = delete;
  Preparers& operator=(const Preparers&) = delete;
  ~Preparers();

  size_t size() const { return threads_.size(); }

  // Never refuses, so the caller must bound what it posts. `work` should take about a millisecond.
  void Post(std::shared_ptr<Traffic> model, int32_t priority, absl::AnyInvocable<void() &&> work);

 private:
  struct Turn;
  void Work();

  absl::Mutex mutex_;
  absl::CondVar work_arrived_;
  Scheduler scheduler_ ABSL_GUARDED_BY(mutex_){SIZE_MAX};
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::thread> threads_;
};

}  // namespace torchd
