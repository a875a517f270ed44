#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

#include "core/base/status.h"

namespace torchd {

// Another change was committed first, so the plan has to be made again.
inline constexpr StatusTag kLostRace("torchd/lost-race");

inline absl::Status LostRace(std::string_view how) {
  return kLostRace.AddTo(absl::AbortedError(how));
}

// The lock that makes a model's changes run one at a time. Unlike a mutex, it can be taken away
// from a change that hangs while it loads, so that nothing blocks a rollback. Thread-safe.
class ABSL_LOCKABLE Turn {
 public:
  using Question = std::function<bool()>;

  // Waits for the turn.
  void Take() ABSL_EXCLUSIVE_LOCK_FUNCTION() { Wait(nullptr, /*is_urgent=*/false); }
  // The same, but gives up and returns false once `is_abandoned`, which may be null, returns true.
  // An urgent caller takes the turn from a holder that has been in YieldDuring for a second.
  bool TakeUnless(const Question& is_abandoned, bool is_urgent)
      ABSL_EXCLUSIVE_TRYLOCK_FUNCTION(true) {
    return Wait(is_abandoned, is_urgent);
  }
  void End() ABSL_UNLOCK_FUNCTION() { Free(); }
  // For the thread-safety analysis, where the turn is held under another name.
  void AssertHeld() const ABSL_ASSERT_EXCLUSIVE_LOCK() {}

  // Runs `work`, during which an urgent caller may take the turn; `work` can ask whether one has.
  // So `work` must touch nothing that the turn guards. Returns false if the turn was taken, which
  // makes the holder's plans out of date. Either way, the holder has the turn again on return.
  bool YieldDuring(absl::FunctionRef<void(const Question& is_overtaken)> work)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(this);

 private:
  bool Wait(const Question& is_abandoned, bool is_urgent);
  void Free();

  absl::Mutex mutex_;
  bool is_free_ ABSL_GUARDED_BY(mutex_) = true;
  absl::Time yielding_since_ ABSL_GUARDED_BY(mutex_) = absl::InfiniteFuture();
  std::atomic<uint64_t> takeovers_ = 0;  // changes only under `mutex_`
};

// Holds the turn for a scope.
class ABSL_SCOPED_LOCKABLE TurnLock {
 public:
  explicit TurnLock(Turn& turn) ABSL_EXCLUSIVE_LOCK_FUNCTION(turn) : turn_(turn) { turn_.Take(); }
  TurnLock(const TurnLock&) = delete;
  TurnLock& operator=(const TurnLock&) = delete;
  ~TurnLock() ABSL_UNLOCK_FUNCTION() { turn_.End(); }

 private:
  Turn& turn_;
};

}  // namespace torchd
