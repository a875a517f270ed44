#pragma once

#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "absl/log/absl_log.h"
#include "absl/synchronization/mutex.h"

#include "core/base/status.h"

namespace torchd {

// A value read from files, and reloaded when they change. If they become invalid, it is kept.
template <typename Value>
class Reloaded {
 public:
  using Read = std::function<absl::StatusOr<Value>()>;

  // `what` names the files in the log.
  static absl::StatusOr<std::unique_ptr<Reloaded>> Create(std::string what, Read read) {
    ABSL_ASSIGN_OR_RETURN(Value first, read());
    return std::unique_ptr<Reloaded>(
        new Reloaded(std::move(what), std::move(read), std::move(first)));
  }

  // Thread-safe.
  std::shared_ptr<const Value> Get() const {
    const absl::ReaderMutexLock lock(mutex_);
    return value_;
  }

  // Rereads the files, and returns true if the value changed. A change needs two equal readings in
  // a row, so that a half-written file is ignored. Call from one thread at a time.
  bool Refresh() {
    const absl::StatusOr<Value> now = read_();
    if (std::exchange(last_, now) != now || std::exchange(settled_, now) == now) return false;
    if (!now.ok()) {
      ABSL_LOG(WARNING) << "kept " << what_ << " as before: " << now.status().message();
      return false;
    }
    auto value = std::make_shared<const Value>(*now);
    {
      const absl::MutexLock lock(mutex_);
      value_.swap(value);
    }
    ABSL_LOG(INFO) << "reloaded " << what_;
    return true;
  }

 private:
  Reloaded(std::string what, Read read, Value first)
      : what_(std::move(what)),
        read_(std::move(read)),
        last_(first),
        settled_(first),
        value_(std::make_shared<const Value>(std::move(first))) {}

  const std::string what_;
  const Read read_;
  absl::StatusOr<Value> last_;
  absl::StatusOr<Value> settled_;
  mutable absl::Mutex mutex_;
  std::shared_ptr<const Value> value_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace torchd
