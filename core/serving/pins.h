#pragma once

#include <cstdint>
#include <memory>
#include <set>

#include "absl/synchronization/mutex.h"

namespace torchd {

// Keeps retention from removing a version while it is being read. Thread-safe.
class Pins : public std::enable_shared_from_this<Pins> {
 public:
  using Pin = std::shared_ptr<void>;

  // Null if the version is being removed.
  Pin Add(int64_t number) {
    const absl::MutexLock lock(mutex_);
    if (leaving_.contains(number)) return nullptr;
    return {this, [self = shared_from_this(), place = pinned_.insert(number)](void*) {
              const absl::MutexLock unpinning(self->mutex_);
              self->pinned_.erase(place);
            }};
  }

  // False if the version is pinned. Otherwise the version cannot be pinned until EndRemoval.
  bool StartRemoval(int64_t number) {
    const absl::MutexLock lock(mutex_);
    if (pinned_.contains(number)) return false;
    leaving_.insert(number);
    return true;
  }

  void EndRemoval() {
    const absl::MutexLock lock(mutex_);
    leaving_.clear();
  }

 private:
  absl::Mutex mutex_;
  std::multiset<int64_t> pinned_ ABSL_GUARDED_BY(mutex_);
  std::set<int64_t> leaving_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace torchd
