// What a model's versions share on the request path.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

#include "core/format/array.h"
#include "core/serving/observer.h"
#include "core/serving/scheduler.h"
#include "core/tensor/scope.h"

namespace torchd {

// A call to try a version with. The inputs have the module's own names.
struct Probe {
  std::string method;
  PlainValues inputs;
};

// A request that was answered lately, kept in memory only. Thread-safe.
class RecentRequestSlot {
 public:
  // True at most once a second, for the caller who should copy its request and Offer it.
  bool Wants(absl::Time now) {
    int64_t due = due_.load(std::memory_order_relaxed);
    const int64_t micros = absl::ToUnixMicros(now);
    return micros >= due && due_.compare_exchange_strong(due, micros + 1'000'000);
  }

  // The request that Wants chose failed: choose the next one.
  void Retry() { due_ = 0; }

  void Offer(std::shared_ptr<const Probe> probe) {
    const absl::MutexLock lock(mutex_);
    probe_.swap(probe);
  }

  // Null if there is none.
  std::shared_ptr<const Probe> Get() const {
    const absl::MutexLock lock(mutex_);
    return probe_;
  }

 private:
  std::atomic<int64_t> due_ = 0;
  mutable absl::Mutex mutex_;
  std::shared_ptr<const Probe> probe_ ABSL_GUARDED_BY(mutex_);
};

struct Traffic {
  std::string model;
  std::shared_ptr<ModelObserver> observer;
  std::shared_ptr<EscapeAccount> escaped = std::make_shared<EscapeAccount>();
  Queue queue;
  RecentRequestSlot recent;
};

}  // namespace torchd
