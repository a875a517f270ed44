#include "core/serving/turn.h"

#include "absl/time/clock.h"

namespace torchd {
namespace {

// A change that is overtaken starts again, so a quick one is waited for.
constexpr absl::Duration kUrgentWait = absl::Seconds(1);

}  // namespace

bool Turn::Take(const std::function<bool()>& abandoned, bool is_urgent) {
  const absl::MutexLock lock(mutex_);
  while (true) {
    const bool is_free =
        mutex_.AwaitWithTimeout(absl::Condition(&is_free_), absl::Milliseconds(100));
    if (abandoned && abandoned()) return false;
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

void Turn::End() {
  const absl::MutexLock lock(mutex_);
  is_free_ = true;
}

bool Turn::YieldDuring(absl::FunctionRef<void(const std::function<bool()>&)> work) {
  const std::function<bool()> is_overtaken = [this, before = takeovers_.load()] {
    return takeovers_ != before;
  };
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
  Take();
  return false;
}

}  // namespace torchd
