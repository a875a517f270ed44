#pragma once

#include <map>
#include <memory>
#include <string>

#include "absl/synchronization/mutex.h"

#include "core/format/array.h"

namespace torchd {

// A request for testing a version outside its traffic. The inputs have the module's own names.
struct Probe {
  std::string method;
  PlainValues inputs;
};

// Of a request to a task, only this many texts or images are used to warm and check a version.
inline constexpr size_t kItemsInProbe = 2;

// For each method, a copy of a request that the current version answered lately. The copies are
// never written to disk. Thread-safe.
class RecentProbes {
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

}  // namespace torchd
