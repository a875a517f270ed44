// Has a model's changes run one at a time, without letting one that hangs block the way back.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace torchd {

// Thread-safe.
class Turn {
 public:
  // Waits for the turn. False, without it, once `abandoned` says so; that may be null. An urgent
  // caller takes it from a holder that has been yielding for a second.
  bool Take(const std::function<bool()>& abandoned = nullptr, bool is_urgent = false);

  void End();

  // Runs `work`, which must touch nothing that the turn guards, and which is told how to ask
  // whether an urgent caller has taken the turn. False if one did: what the holder had planned is
  // then out of date. Either way the caller has the turn again. REQUIRES: the caller has the turn.
  bool YieldDuring(absl::FunctionRef<void(const std::function<bool()>& is_overtaken)> work);

 private:
  absl::Mutex mutex_;
  bool is_free_ ABSL_GUARDED_BY(mutex_) = true;
  absl::Time yielding_since_ ABSL_GUARDED_BY(mutex_) = absl::InfiniteFuture();
  std::atomic<uint64_t> takeovers_ = 0;  // changes only under the lock
};

}  // namespace torchd
