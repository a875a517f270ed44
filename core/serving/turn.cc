#include "core/serving/turn.h"

#include "absl/time/clock.h"

namespace torchd {
namespace {

// A change that loses the turn must start again, so an urgent caller first waits this long.
constexpr absl::Duration kUrgentWait = absl::Seconds(1);

}  // namespace

bool Turn::Wait(const Question& is_abandoned, bool is_urgent) {
  const absl::MutexLock lock(mutex_);
  while (true) {
    const bool is_free =
        mutex_.AwaitWithTimeout(absl::Condition(&is_free_), absl::Milliseconds(100));
    if (is_abandoned && is_abandoned()) return false;
    if (is_free) break;
    if (is_urgent && absl::Now() - yielding_since_ > kUrgentWait) {
      yielding_since_ = absl::InfiniteFuture();
      ++takeovers_;
      break;
    }
  }
  is_free_ = false;
  return true;
}

void Turn::Free() {
  const absl::MutexLock lock(mutex_);
  is_free_ = true;
}

bool Turn::YieldDuring(absl::FunctionRef<void(const Question&)> work) {
  const Question is_overtaken = [this, before = takeovers_.load()] { return takeovers_ != before; };
  {
    const absl::MutexLock lock(mutex_);
    yielding_since_ = absl::Now();
  }
  work(is_overtaken);
  {
    const absl::MutexLock lock(mutex_);
    if (!is_overtaken()) {
      yielding_since_ = absl::InfiniteFuture();
      return true;
    }
  }
  Wait(nullptr, /*is_urgent=*/false);
  return false;
}

}  // namespace torchd
