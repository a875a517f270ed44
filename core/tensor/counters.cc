#include "core/tensor/counters.h"

#include <deque>

#include "absl/base/no_destructor.h"
#include "absl/synchronization/mutex.h"

namespace torchd {
namespace {

// One thread's counts, in their own cache line. Slots are reused but never reset, so sums hold.
struct alignas(64) Slot {
  std::array<std::atomic<int64_t>, kScopeEventCount> counts{};
  std::atomic<bool> in_use = false;
  std::atomic<int64_t> bytes = 0;  // allocated minus freed

  void AddTo(ScopeCounters& sum) const {
    for (size_t i = 0; i < kScopeEventCount; ++i) {
      sum.counts[i] += counts[i].load(std::memory_order_relaxed);
    }
  }
};

struct Slots {
  absl::Mutex mutex;
  std::deque<Slot> all ABSL_GUARDED_BY(mutex);
};

Slots& GlobalSlots() {
  static absl::NoDestructor<Slots> slots;
  return *slots;
}

// Stays valid after ~Lease, because other thread-local objects may free buffers as the thread ends.
thread_local Slot* thread_slot = nullptr;

class Lease {
 public:
  Lease() {
    Slots& slots = GlobalSlots();
    const absl::MutexLock lock(slots.mutex);
    for (Slot& slot : slots.all) {
      if (!slot.in_use) thread_slot = &slot;
    }
    if (thread_slot == nullptr) thread_slot = &slots.all.emplace_back();
    thread_slot->in_use = true;
    thread_slot->AddTo(inherited_);
  }
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease() { thread_slot->in_use = false; }

  const ScopeCounters& inherited() const { return inherited_; }

 private:
  ScopeCounters inherited_;
};

const Lease& ThreadLease() {
  thread_local const Lease lease;
  return lease;
}

}  // namespace

int64_t ScopeCounters::created() const {
  return (*this)[ScopeEvent::kCreatedInScope] + (*this)[ScopeEvent::kCreatedOutsideScope];
}

int64_t ScopeCounters::disposed() const {
  return (*this)[ScopeEvent::kDisposedInScope] + (*this)[ScopeEvent::kDisposedOutsideScope];
}

ScopeCounters ScopeCounters::operator-(const ScopeCounters& earlier) const {
  ScopeCounters difference = *this;
  for (size_t i = 0; i < kScopeEventCount; ++i) difference.counts[i] -= earlier.counts[i];
  return difference;
}

ScopeCounters ThreadScopeCounters() {
  const Lease& lease = ThreadLease();
  ScopeCounters counters;
  thread_slot->AddTo(counters);
  return counters - lease.inherited();
}

ScopeCounters TotalScopeCounters() {
  Slots& slots = GlobalSlots();
  const absl::MutexLock lock(slots.mutex);
  ScopeCounters sum;
  for (const Slot& slot : slots.all) slot.AddTo(sum);
  return sum;
}

ByteMeter::ByteMeter() {
  ThreadLease();
  counter_ = &thread_slot->bytes;
  start_ = *counter_;
}

int64_t LiveTensorBytes() {
  Slots& slots = GlobalSlots();
  const absl::MutexLock lock(slots.mutex);
  int64_t sum = 0;
  for (const Slot& slot : slots.all) sum += slot.bytes.load(std::memory_order_relaxed);
  return sum;
}

void CountTensorBytes(int64_t change) {
  if (thread_slot == nullptr) ThreadLease();
  thread_slot->bytes.fetch_add(change, std::memory_order_relaxed);
}

void CountScopeEvent(ScopeEvent event, int64_t times) {
  if (thread_slot == nullptr) ThreadLease();
  thread_slot->counts[static_cast<size_t>(event)].fetch_add(times, std::memory_order_relaxed);
}

}  // namespace torchd
