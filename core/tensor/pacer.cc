#include "core/tensor/pacer.h"

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <ctime>
#include <map>
#include <thread>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/log/absl_check.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"

namespace torchd {
namespace {

// A background thread gets a tenth of a busy core, so one that gets a quarter has found spare time.
constexpr absl::Duration kPacingStep = absl::Milliseconds(20);
constexpr double kSpareShare = 0.25;
// How long such a finding holds: long enough to outlast a burst of requests.
constexpr absl::Duration kSparePeriod = absl::Milliseconds(200);

bool SetIdle(pid_t thread, bool is_idle) {
  const sched_param none{};
  return sched_setscheduler(thread, is_idle ? SCHED_IDLE : SCHED_OTHER, &none) == 0;
}

bool CanLeaveIdle() {
  if (sched_getscheduler(0) != SCHED_OTHER) return false;  // keeps a policy that chrt gave
  bool can = false;
  std::thread([&] { can = SetIdle(0, true) && SetIdle(0, false); }).join();
  return can;
}

absl::Duration TimeOn(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return absl::DurationFromTimespec(time);
}

class Pacer {
 public:
  // Null if threads cannot be paced.
  static Pacer* Get() {
    static const bool can = CanLeaveIdle();
    if (!can) return nullptr;
    static absl::NoDestructor<Pacer> pacer;
    return pacer.get();
  }

  Pacer() { std::thread(&Pacer::Watch, this).detach(); }

  void Add(pid_t thread, clockid_t clock) {
    SetIdle(thread, false);  // a thread starts with the policy of the one that started it
    {
      const absl::MutexLock lock(mutex_);
      threads_[thread] = {.clock = clock, .used = TimeOn(clock)};
    }
    if (has_spare_time_) SetIdle(thread, true);
  }

  void Remove(pid_t thread) {
    SetIdle(thread, false);  // an idle thread could keep the lock for a long time
    const absl::MutexLock lock(mutex_);
    used_by_ended_ += threads_.extract(thread).mapped().TakeUsed();
    SetIdle(thread, false);
  }

 private:
  struct Usage {
    // The processor time since the last call.
    absl::Duration TakeUsed() {
      const absl::Duration before = std::exchange(used, TimeOn(clock));
      return used - before;
    }

    clockid_t clock = 0;
    absl::Duration used;
  };

  bool HasThreads() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !threads_.empty(); }

  [[noreturn]] void Watch() {
    pthread_setname_np(pthread_self(), "torchd-pacer");
    absl::Duration spare_until;
    while (true) {
      const absl::Duration start = TimeOn(CLOCK_MONOTONIC);
      absl::SleepFor(kPacingStep);
      const absl::MutexLock lock(mutex_);
      // Many short tasks count as one thread.
      absl::Duration most = std::exchange(used_by_ended_, absl::ZeroDuration());
      for (auto& [thread, usage] : threads_) most = std::max(most, usage.TakeUsed());
      const absl::Duration now = TimeOn(CLOCK_MONOTONIC);
      if (most >= kSpareShare * (now - start)) spare_until = now + kSparePeriod;
      has_spare_time_ = now < spare_until;
      for (const auto& [thread, usage] : threads_) SetIdle(thread, has_spare_time_);
      if (has_spare_time_) continue;
      mutex_.Await(absl::Condition(this, &Pacer::HasThreads));
      used_by_ended_ = absl::ZeroDuration();
    }
  }

  std::atomic<bool> has_spare_time_ = false;
  absl::Mutex mutex_;
  std::map<pid_t, Usage> threads_ ABSL_GUARDED_BY(mutex_);
  absl::Duration used_by_ended_ ABSL_GUARDED_BY(mutex_);  // in this step
};

}  // namespace

Paced::Paced() : thread_(gettid()) {
  if (Pacer::Get() == nullptr) return;
  clockid_t clock = 0;
  ABSL_CHECK(pthread_getcpuclockid(pthread_self(), &clock) == 0);
  Pacer::Get()->Add(thread_, clock);
}

Paced::~Paced() {
  if (Pacer::Get() != nullptr) Pacer::Get()->Remove(thread_);
}

}  // namespace torchd
