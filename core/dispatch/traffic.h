// What a model's versions share on the request path.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "absl/synchronization/mutex.h"

#include "core/dispatch/observer.h"
#include "core/dispatch/scheduler.h"
#include "core/format/array.h"
#include "core/tensor/scope.h"

namespace torchd {

struct Version;

// A call to try a version with. The inputs have the module's own names.
struct Probe {
  std::string method;
  PlainValues inputs;
};

// For each method, a request that the current version answered lately. In memory only. Thread-safe.
class RecentRequests {
 public:
  using ByMethod = std::map<std::string, std::shared_ptr<const Probe>>;

  void Keep(std::shared_ptr<const Probe> probe) {
    const absl::MutexLock lock(mutex_);
    probes_[probe->method].swap(probe);
  }

  ByMethod Get() const {
    const absl::MutexLock lock(mutex_);
    return probes_;
  }

  void Clear() {
    const absl::MutexLock lock(mutex_);
    probes_.clear();
  }

 private:
  mutable absl::Mutex mutex_;
  ByMethod probes_ ABSL_GUARDED_BY(mutex_);
};

struct Traffic {
  std::string model;
  std::shared_ptr<ModelObserver> observer;
  std::shared_ptr<EscapeAccount> escaped = std::make_shared<EscapeAccount>();
  std::atomic<int64_t> current_version = 0;
  std::atomic<int64_t> unloaded_at = INT64_MAX;  // in Unix nanoseconds, while it is unloaded
  std::atomic<int64_t> open_streams = 0;
  Queue queue;
  Queue shadow_queue{/*is_background=*/true};
  RecentRequests recent;

  // Has a version's trial judged in the background. Called by workers.
  std::function<void(std::shared_ptr<Version>)> judge;
};

}  // namespace torchd
