// Tells ThreadSanitizer of Abseil's locks, as Abseil itself would had it been built for it. Each
// function here stands in front of the library's own.
#include <dlfcn.h>

#include <cstring>

#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "sanitizer/tsan_interface.h"

namespace {

// The library's function of the same name as this one of ours.
template <typename Result, typename Class, typename... Arguments>
auto Original(Result (Class::*ours)(Arguments...)) {
  void* address = nullptr;
  std::memcpy(static_cast<void*>(&address), &ours, sizeof address);
  Dl_info info{};
  dladdr(address, &info);
  return reinterpret_cast<Result (*)(Class*, Arguments...)>(dlsym(RTLD_NEXT, info.dli_sname));
}

// For as long as it lives, the thread is taking the lock.
class Taking {
 public:
  explicit Taking(absl::Mutex* mutex, unsigned flags = 0) : flags(flags), mutex_(mutex) {
    __tsan_mutex_pre_lock(mutex_, flags);
  }
  Taking(const Taking&) = delete;
  Taking& operator=(const Taking&) = delete;
  ~Taking() { __tsan_mutex_post_lock(mutex_, flags, 0); }

  unsigned flags;

 private:
  absl::Mutex* mutex_;
};

void Released(absl::Mutex* mutex) {
  __tsan_mutex_pre_unlock(mutex, 0);
  __tsan_mutex_post_unlock(mutex, 0);
}

}  // namespace

using absl::synchronization_internal::KernelTimeout;

void absl::Mutex::lock() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  static const auto original = Original(&Mutex::lock);
  const Taking taking(this);
  original(this);
}

void absl::Mutex::lock_shared() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  static const auto original = Original(&Mutex::lock_shared);
  const Taking taking(this, __tsan_mutex_read_lock);
  original(this);
}

bool absl::Mutex::try_lock() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  static const auto original = Original(&Mutex::try_lock);
  Taking taking(this, __tsan_mutex_try_lock);
  if (original(this)) return true;
  taking.flags |= __tsan_mutex_try_lock_failed;
  return false;
}

void absl::Mutex::unlock() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  static const auto original = Original(&Mutex::unlock);
  __tsan_mutex_pre_unlock(this, 0);
  original(this);
  __tsan_mutex_post_unlock(this, 0);
}

void absl::Mutex::unlock_shared() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  static const auto original = Original(&Mutex::unlock_shared);
  __tsan_mutex_pre_unlock(this, __tsan_mutex_read_lock);
  original(this);
  __tsan_mutex_post_unlock(this, __tsan_mutex_read_lock);
}

bool absl::Mutex::LockWhenCommon(const Condition& cond, KernelTimeout t, bool write) {
  static const auto original = Original(&Mutex::LockWhenCommon);
  const Taking taking(this, write ? 0 : __tsan_mutex_read_lock);
  return original(this, cond, t, write);
}

// Nothing here waits with a reader's lock.
bool absl::Mutex::AwaitCommon(const Condition& cond, KernelTimeout t) {
  static const auto original = Original(&Mutex::AwaitCommon);
  Released(this);
  const Taking taking(this);
  return original(this, cond, t);
}

bool absl::CondVar::WaitCommon(Mutex* mutex, KernelTimeout t) {
  static const auto original = Original(&CondVar::WaitCommon);
  Released(mutex);
  const Taking taking(mutex);
  return original(this, mutex, t);
}

// These go by the lock above, and by a flag that the sanitizer can see.
void absl::Notification::Notify() {
  const MutexLock lock(mutex_);
  notified_yet_.store(true, std::memory_order_release);
}

void absl::Notification::WaitForNotification() const {
  const MutexLock lock(mutex_, Condition(this, &Notification::HasBeenNotified));
}
