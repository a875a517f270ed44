// Keeps the daemon within its memory limit, past which the kernel would kill it.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace torchd {

// Thread-safe.
class MemoryBudget {
 public:
  struct Options {
    int64_t max_bytes = 0;  // a limit besides the cgroups'; 0 for none
    std::filesystem::path root = "/";
  };

  // Held until the memory is in use, and so counts by itself.
  using Reservation = std::shared_ptr<void>;

  // Less than this is not worth a look at the kernel's figures.
  static constexpr uint64_t kSmall = uint64_t{1} << 20U;

  // `free_up` is called before a refusal, to give back what is on its way out.
  MemoryBudget(Options options, std::function<void()> free_up);

  // Waits while it is other reservations that are in the way, so a thread must hold only one.
  // RESOURCE_EXHAUSTED if `bytes` do not fit.
  absl::StatusOr<Reservation> Reserve(uint64_t bytes);

  // The same for a request or a reply. It never waits, and what is small always fits.
  absl::StatusOr<Reservation> TryReserve(uint64_t bytes);

  // The part of the limit that is kept for what no one reserves; INT64_MAX if there is no limit.
  int64_t spare() const { return spare_.load(std::memory_order_relaxed); }

  // The most that has been free in the last few seconds: the room for requests, without those that
  // are passing through. INT64_MAX if there is no limit. It reads no file.
  int64_t room_for_requests() const { return room_for_requests_.load(std::memory_order_relaxed); }

  // What all tensors together may take, as of the last Refresh. It reads no file.
  int64_t max_tensor_bytes() const { return max_tensor_bytes_.load(std::memory_order_relaxed); }
  void Refresh();

 private:
  struct Room {
    int64_t left = INT64_MAX;
    int64_t limit = INT64_MAX;
  };

  // Under the tightest limit. Limits are read each time, as a pod can be resized.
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
  // The most that was free in the period that began at `period_`, and in the one before.
  absl::Time period_ ABSL_GUARDED_BY(mutex_);
  std::array<int64_t, 2> most_left_ ABSL_GUARDED_BY(mutex_) = {};
};

}  // namespace torchd
