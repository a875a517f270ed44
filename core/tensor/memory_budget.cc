#include "core/tensor/memory_budget.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <system_error>
#include <utility>

#include "absl/time/clock.h"

#include "core/base/cgroup.h"
#include "core/base/text.h"
#include "core/tensor/buffer_pool.h"
#include "core/tensor/counters.h"

namespace torchd {
namespace {

// A twentieth of the limit is left for memory that nobody reserves: messages, stacks and code.
constexpr int64_t kSpareDivisor = 20;

constexpr absl::Duration kRoomPeriod = absl::Seconds(2);

int64_t AnonymousBytes(const std::filesystem::path& root) {
  int64_t all = 0;
  int64_t resident = 0;
  int64_t in_files = 0;
  std::ifstream(root / "proc/self/statm") >> all >> resident >> in_files;
  return (resident - in_files) * getpagesize();
}

std::vector<std::filesystem::path> MemoryCgroups(const std::filesystem::path& root) {
  std::vector<std::filesystem::path> folders = CgroupFolders(root);
  std::erase_if(folders, [](const std::filesystem::path& folder) {
    std::error_code error;
    return !std::filesystem::exists(folder / "memory.stat", error);
  });
  return folders;
}

}  // namespace

MemoryBudget::MemoryBudget(Options options, std::function<void()> free_up)
    : options_(std::move(options)),
      free_up_(std::move(free_up)),
      cgroups_(MemoryCgroups(options_.root)) {
  Refresh();
}

MemoryBudget::Room MemoryBudget::Measure() const {
  Room room;
  const auto bind = [&](int64_t limit, int64_t used) {
    const int64_t left = std::max<int64_t>(limit - (limit / kSpareDivisor) - used, 0);
    if (left < room.left) room = {left, limit};
  };
  if (options_.max_bytes > 0) bind(options_.max_bytes, AnonymousBytes(options_.root));
  for (const std::filesystem::path& folder : cgroups_) {
    if (const int64_t limit = MemoryLimitIn(folder); limit != INT64_MAX)
      bind(limit, MemoryUsedIn(folder));
  }
  return room;
}

void MemoryBudget::Refresh() {
  const Room room = Measure();
  if (room.limit == INT64_MAX) {
    max_tensor_bytes_ = room_for_requests_ = spare_ = INT64_MAX;
    return;
  }
  spare_ = room.limit / kSpareDivisor;
  {
    const absl::MutexLock lock(mutex_);
    if (const absl::Time now = absl::Now(); now - period_ > kRoomPeriod) {
      period_ = now;
      most_left_ = {0, most_left_[0]};
    }
    most_left_[0] = std::max(most_left_[0], room.left);
    room_for_requests_ = std::ranges::max(most_left_);
  }
  // A tensor whose pages have yet to be touched is not in the kernel's count.
  const auto pooled = static_cast<int64_t>(BufferPool::TotalIdleBytes());
  max_tensor_bytes_ = std::min(room.left + LiveTensorBytes() + pooled, room.limit - spare());
}

absl::StatusOr<MemoryBudget::Reservation> MemoryBudget::Reserve(uint64_t bytes) {
  if (std::cmp_greater(bytes, Measure().left)) free_up_();
  const absl::MutexLock lock(mutex_);
  Room room = Measure();
  for (; reserved_ > 0 && std::cmp_greater(reserved_ + bytes, room.left); room = Measure())
    released_.Wait(&mutex_);
  if (std::cmp_greater(bytes, room.left)) {
    return ResourceExhausted("it needs ", HumanBytes(bytes),
                             " of memory, and the daemon's limit of ", HumanBytes(room.limit),
                             " leaves ", HumanBytes(room.left),
                             "; unload a model, lower keep_warm, or raise the limit");
  }
  return Hold(bytes);
}

absl::StatusOr<MemoryBudget::Reservation> MemoryBudget::TryReserve(uint64_t bytes) {
  if (bytes < kSmall || max_tensor_bytes() == INT64_MAX) return Reservation();
  const absl::MutexLock lock(mutex_);
  const Room room = Measure();
  if (std::cmp_less_equal(reserved_ + bytes, room.left)) return Hold(bytes);
  return ResourceExhausted("it needs ", HumanBytes(bytes),
                           " more of memory, and the daemon's limit of ", HumanBytes(room.limit),
                           " leaves too little; send less at a time, or try again later");
}

MemoryBudget::Reservation MemoryBudget::Hold(uint64_t bytes) {
  reserved_ += bytes;
  return Reservation(this, [bytes](MemoryBudget* budget) {
    const absl::MutexLock released(budget->mutex_);
    budget->reserved_ -= bytes;
    budget->released_.SignalAll();
  });
}

}  // namespace torchd
