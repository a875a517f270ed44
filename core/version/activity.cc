#include "core/version/activity.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <utility>
#include <vector>

namespace torchd {
namespace {

constexpr size_t kSignalStackSize = size_t{64} << 10U;

struct alignas(64) Slot {
  std::atomic<bool> is_taken = false;
  std::atomic<const Activity*> activity = nullptr;
};

std::array<Slot, 1024> slots;

thread_local const Activity* own_activity = nullptr;

// A thread's slot, and a stack on which a signal can be handled after its own has overflowed.
class ThreadRecord {
 public:
  ThreadRecord() {
    auto* const found =
        std::ranges::find_if(slots, [](Slot& slot) { return !slot.is_taken.exchange(true); });
    if (found != slots.end()) slot_ = found;
    // A sanitizer brings a stack of its own.
    if (stack_t present{}; sigaltstack(nullptr, &present) != 0 || present.ss_flags != SS_DISABLE)
      return;
    stack_.resize(kSignalStackSize);
    const stack_t stack{.ss_sp = stack_.data(), .ss_size = stack_.size()};
    sigaltstack(&stack, nullptr);
  }
  ThreadRecord(const ThreadRecord&) = delete;
  ThreadRecord& operator=(const ThreadRecord&) = delete;
  ~ThreadRecord() {
    if (const stack_t none{.ss_flags = SS_DISABLE}; !stack_.empty()) sigaltstack(&none, nullptr);
    if (slot_ != nullptr) slot_->is_taken = false;
  }

  void Show(const Activity* activity) {
    if (slot_ != nullptr) slot_->activity.store(activity, std::memory_order_release);
  }

 private:
  Slot* slot_ = nullptr;
  std::vector<char> stack_;
};

const Activity* SetOwnActivity(const Activity* activity) {
  thread_local ThreadRecord record;
  record.Show(activity);
  return std::exchange(own_activity, activity);
}

}  // namespace

Activity::Activity(Facts facts) : facts_(std::move(facts)), outer_(SetOwnActivity(this)) {}

Activity::~Activity() { SetOwnActivity(outer_); }

void Activity::ForEachSuspect(absl::FunctionRef<void(const Facts&)> visit) {
  if (own_activity != nullptr) return visit(own_activity->facts_);
  for (const Slot& slot : slots) {
    if (const Activity* activity = slot.activity) visit(activity->facts_);
  }
}

}  // namespace torchd
