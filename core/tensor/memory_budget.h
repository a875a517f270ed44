// Keeps the daemon within its memory limit, past which the kernel would kill it.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

#include "core/base/status.h"

namespace torchd {

// Thread-safe.
class MemoryBudget {
 public:
  struct Options {
    int64_t max_bytes = 0;  // a limit in addition to the cgroups'; 0 for none
    std::filesystem::path root = "/";
  };

  // Hold a reservation until its memory is in use, after which the kernel's figures include it.
  using Reservation = std::shared_ptr<void>;

  // TryReserve grants less than this without reading the kernel's figures.
  static constexpr uint64_t kSmall = uint64_t{1} << 20U;

  // Reserve calls `free_up` before it refuses, to release memory that is waiting to be freed.
  MemoryBudget(Options options, std::function<void()> free_up);

  // RESOURCE_EXHAUSTED if `bytes` do not fit. Waits if other reservations are in the way, so a
  // thread must hold at most one.
  absl::StatusOr<Reservation> Reserve(uint64_t bytes);

  // Like Reserve, but never waits. For requests and replies.
  absl::StatusOr<Reservation> TryReserve(uint64_t bytes);

  // The margin kept for memory that nobody reserves; INT64_MAX if there is no limit.
  int64_t spare() const { return spare_.load(std::memory_order_relaxed); }

  // The peak free memory of the last few seconds, which estimates the room for requests without
  // those in flight. INT64_MAX if there is no limit. Reads no file.
  int64_t room_for_requests() const { return room_for_requests_.load(std::memory_order_relaxed); }

  // The limit on all tensors together, as of the last Refresh. Reads no file.
  int64_t max_tensor_bytes() const { return max_tensor_bytes_.load(std::memory_order_relaxed); }
  void Refresh();

 private:
  struct Room {
    int64_t left = INT64_MAX;
    int64_t limit = INT64_MAX;
  };

  // The room under the tightest limit. Limits are read each time, as a pod can be resized.
  Room Measure() const;
  Reservation Hold(uint64_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Options options_;
  const std::function<void()> free_up_;
  const std::vector<std::filesystem::path> cgroups_;
  std::atomic<int64_t> max_tensor_bytes_ = INT64_MAX;
  std::atomic<int64_t> room_for_requests_ = INT64_MAX;
  std::atomic<int64_t> spare_ = INT64_MAX;
  absl::Mutex mutex_;
  absl::CondVar released_;
  uint64_t reserved_ ABSL_GUARDED_BY(mutex_) = 0;
  // The peak free memory in the period that began at `period_`, and in the period before it.
  absl::Time period_ ABSL_GUARDED_BY(mutex_);
  std::array<int64_t, 2> most_left_ ABSL_GUARDED_BY(mutex_) = {};
};

}  // namespace torchd
