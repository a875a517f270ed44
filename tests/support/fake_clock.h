#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "absl/synchronization/mutex.h"
#include "absl/time/clock_interface.h"
#include "absl/time/time.h"

namespace torchd::test {

// Time passes only when a test advances it, or when some thread sleeps. Thread-safe.
class FakeClock final : public absl::Clock {
 public:
  void Advance(absl::Duration time) { nanos_ += absl::ToInt64Nanoseconds(time); }

  absl::Time TimeNow() override { return absl::FromUnixNanos(nanos_); }
  void Sleep(absl::Duration time) override { Advance(std::max(time, absl::ZeroDuration())); }
  void SleepUntil(absl::Time end) override { Sleep(end - TimeNow()); }
  bool AwaitWithDeadline(absl::Mutex* /*mutex*/, const absl::Condition& condition,
                         absl::Time deadline) override {
    if (!condition.Eval()) SleepUntil(deadline);
    return condition.Eval();
  }

 private:
  std::atomic<int64_t> nanos_ = int64_t{1'700'000'000} * 1'000'000'000;
};

}  // namespace torchd::test
