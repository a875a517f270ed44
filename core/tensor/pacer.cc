#include "core/tensor/pacer.h"

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <ctime>
#include <map>
#include <thread>

#include "absl/base/no_destructor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"

namespace torchd {
namespace {

// A background thread gets a tenth of a busy core, so one that gets a quarter has found spare time.
constexpr absl::Duration kPacingStep = absl::Milliseconds(20);
constexpr double kSpareShare = 0.25;

// Long enough to outlast a burst of requests.
constexpr absl::Duration kStarvingPeriod = absl::Milliseconds(200);
constexpr double kStarvingShare = 0.1;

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
    const absl::MutexLock lock(mutex_);
    threads_[thread] = {.clock = clock, .since = TimeOn(CLOCK_MONOTONIC), .used = TimeOn(clock)};
  }

  void Remove(pid_t thread) {
    SetIdle(thread, false);  // an idle thread could keep the lock for a long time
    const absl::MutexLock lock(mutex_);
    threads_.erase(thread);
    SetIdle(thread, false);
  }

 private:
  struct Pace {
    clockid_t clock = 0;
    absl::Duration since;
    absl::Duration used;  // by then
    bool is_idle = false;
  };

  bool HasThreads() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !threads_.empty(); }

  [[noreturn]] void Watch() {
    pthread_setname_np(pthread_self(), "torchd-pacer");
    while (true) {
      absl::SleepFor(kPacingStep);
      const absl::MutexLock lock(mutex_, absl::Condition(this, &Pacer::HasThreads));
      for (auto& [thread, pace] : threads_) Adjust(thread, pace);
    }
  }

  static void Adjust(pid_t thread, Pace& pace) {
    const absl::Duration now = TimeOn(CLOCK_MONOTONIC);
    if (now - pace.since < (pace.is_idle ? kStarvingPeriod : kPacingStep)) return;
    const absl::Duration used = TimeOn(pace.clock);
    const bool is_idle = absl::FDivDuration(used - pace.used, now - pace.since) >=
                         (pace.is_idle ? kStarvingShare : kSpareShare);
    if (is_idle != pace.is_idle) SetIdle(thread, is_idle);
    pace = {.clock = pace.clock, .since = now, .used = used, .is_idle = is_idle};
  }

  absl::Mutex mutex_;
  std::map<pid_t, Pace> threads_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

Paced::Paced() : thread_(gettid()) {
  clockid_t clock = 0;
  if (Pacer::Get() == nullptr || pthread_getcpuclockid(pthread_self(), &clock) != 0) return;
  SetIdle(thread_, false);  // a thread starts with the policy of the one that started it
  Pacer::Get()->Add(thread_, clock);
}

Paced::~Paced() {
  if (Pacer::Get() != nullptr) Pacer::Get()->Remove(thread_);
}

}  // namespace torchd
