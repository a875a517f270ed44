#include "core/tensor/pacer.h"

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <fstream>
#include <map>
#include <optional>
#include <thread>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"

namespace torchd {
namespace {

constexpr absl::Duration kPacingStep = absl::Milliseconds(20);
// On a busy core, a background thread runs for a tenth of the time that it wants to. So threads
// that run for a fifth have found spare time.
constexpr double kSpareShare = 0.2;
// How long such a finding holds: long enough to outlast a burst of requests.
constexpr std::chrono::milliseconds kSparePeriod{200};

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

// How long threads have run, and have waited for a core. A wait counts once it has ended.
struct Usage {
  int64_t ran_ns = 0;
  int64_t waited_ns = 0;
};

// Zeros if the kernel does not say, so that no spare time is ever found.
Usage UsageOf(pid_t thread) {
  Usage usage;
  std::ifstream(absl::StrCat("/proc/self/task/", thread, "/schedstat")) >> usage.ran_ns >>
      usage.waited_ns;
  return usage;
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

  void Add(pid_t thread) {
    SetIdle(thread, false);  // a thread starts with the policy of the one that started it
    {
      const absl::MutexLock lock(mutex_);
      threads_[thread];
    }
    // Without the yield, the thread would keep its core until the next tick.
    if (has_spare_time_ && SetIdle(thread, true)) sched_yield();
  }

  void Remove(pid_t thread) {
    SetIdle(thread, false);  // an idle thread could keep the lock for a long time
    const absl::MutexLock lock(mutex_);
    threads_.erase(thread);
    SetIdle(thread, false);
  }

 private:
  bool HasThreads() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !threads_.empty(); }

  [[noreturn]] void Watch() {
    pthread_setname_np(pthread_self(), "torchd-pacer");
    auto spare_until = std::chrono::steady_clock::now();
    for (Usage lately;; absl::SleepFor(kPacingStep)) {
      const absl::MutexLock lock(mutex_);
      if (!has_spare_time_) mutex_.Await(absl::Condition(this, &Pacer::HasThreads));
      AddUsage(lately);
      const auto now = std::chrono::steady_clock::now();
      if (const absl::Duration wanted = absl::Nanoseconds(lately.ran_ns + lately.waited_ns);
          wanted >= kPacingStep / 2) {
        if (absl::Nanoseconds(lately.ran_ns) >= kSpareShare * wanted)
          spare_until = now + kSparePeriod;
        lately = {};
      }
      has_spare_time_ = now < spare_until;
      for (const auto& [thread, usage] : threads_) SetIdle(thread, has_spare_time_);
    }
  }

  // Adds what the threads have used since the last call.
  void AddUsage(Usage& sum) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    for (auto& [thread, before] : threads_) {
      const Usage now = UsageOf(thread);
      sum.ran_ns += now.ran_ns - before.value_or(now).ran_ns;
      sum.waited_ns += now.waited_ns - before.value_or(now).waited_ns;
      before = now;
    }
  }

  std::atomic<bool> has_spare_time_ = false;
  absl::Mutex mutex_;
  std::map<pid_t, std::optional<Usage>> threads_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

Paced::Paced() : thread_(gettid()) {
  if (Pacer::Get() != nullptr) Pacer::Get()->Add(thread_);
}

Paced::~Paced() {
  if (Pacer::Get() != nullptr) Pacer::Get()->Remove(thread_);
}

}  // namespace torchd
