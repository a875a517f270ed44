#pragma once

#include <atomic>
#include <cstddef>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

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

  // The history has more requests, on which a lower precision can be judged.
  static constexpr size_t kHistoryLength = 32;
  static constexpr size_t kHistoryBytes = size_t{32} << 20U;

  void Keep(std::shared_ptr<const Probe> probe) {
    const absl::MutexLock lock(mutex_);
    probes_[probe->method].swap(probe);
  }
  void AddToHistory(std::shared_ptr<const Probe> probe, size_t bytes) {
    const absl::MutexLock lock(mutex_);
    history_.emplace_back(std::move(probe), bytes);
    for (history_bytes_ += bytes;
         history_.size() > kHistoryLength || history_bytes_ > kHistoryBytes; history_.pop_front()) {
      history_bytes_ -= history_.front().second;
      is_full_ = true;
    }
  }
  void Clear() {
    const absl::MutexLock lock(mutex_);
    probes_.clear();
    history_.clear();
    history_bytes_ = 0;
    is_full_ = false;
  }

  ByMethod Get() const {
    const absl::MutexLock lock(mutex_);
    return probes_;
  }
  bool has_full_history() const { return is_full_; }
  // Empty until it is full, as a few requests say little.
  std::vector<std::shared_ptr<const Probe>> History() const {
    const absl::MutexLock lock(mutex_);
    std::vector<std::shared_ptr<const Probe>> all;
    for (const auto& [probe, bytes] : history_) {
      if (is_full_) all.push_back(probe);
    }
    return all;
  }

 private:
  mutable absl::Mutex mutex_;
  ByMethod probes_ ABSL_GUARDED_BY(mutex_);
  std::deque<std::pair<std::shared_ptr<const Probe>, size_t>> history_ ABSL_GUARDED_BY(mutex_);
  size_t history_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  std::atomic<bool> is_full_ = false;
};

}  // namespace torchd
