// Stops a run that takes too much memory, or that nobody waits for.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "core/base/status.h"

namespace torchd {

struct RunLimits {
  size_t max_bytes = 0;                      // held by the run's scope at once; 0 is no limit
  int64_t max_bytes_in_process = INT64_MAX;  // all tensors; checked as the run grows
  std::function<bool()> is_abandoned;        // asked often, so it must be quick; may be null
};

// While a guard exists, the static checks below throw on its thread once a limit is exceeded, and
// keep throwing from then on.
class RunGuard {
 public:
  // REQUIRES: `limits` outlives the guard.
  explicit RunGuard(const RunLimits& limits);
  RunGuard(const RunGuard&) = delete;
  RunGuard& operator=(const RunGuard&) = delete;
  ~RunGuard();

  // `bytes` is what the scope would hold after allocating `size`.
  static void BeforeAllocating(size_t size, size_t bytes);
  static void Poll();
  // For a tensor that no scope owns, such as packed weights. Only the process's limit applies.
  static void BeforeAllocatingOutsideScope(size_t size);

  // Why a check threw: RESOURCE_EXHAUSTED or CANCELLED. TorchScript loses the exception's type.
  const absl::Status& verdict() const { return verdict_; }

 private:
  absl::Status CheckMemory(size_t size, size_t bytes);
  absl::Status CheckRoomInProcess(size_t size) const;

  const RunLimits& limits_;
  RunGuard* const outer_;
  size_t checked_bytes_ = 0;
  absl::Status verdict_;
};

// The run was stopped by the whole daemon's memory limit, which is no fault of the model's.
inline constexpr StatusTag kShortOfMemory("torchd/short-of-memory");

}  // namespace torchd
