// Stops a run that takes too much memory, or that nobody waits for.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "absl/status/status.h"

#include "core/base/status_tag.h"

namespace torchd {

struct RunLimits {
  size_t max_bytes = 0;                      // that the run's scope holds at once; 0 is no limit
  int64_t max_bytes_in_process = INT64_MAX;  // of all tensors; looked at as the run grows
  std::function<bool()> is_abandoned;        // asked often, so it must be quick; may be null
};

// While it exists, a checkpoint on its thread throws once a limit is passed, and ever after.
class RunGuard {
 public:
  // REQUIRES: `limits` outlives it.
  explicit RunGuard(const RunLimits& limits);
  RunGuard(const RunGuard&) = delete;
  RunGuard& operator=(const RunGuard&) = delete;
  ~RunGuard();

  // The checkpoints. `bytes` is what the scope would then hold.
  static void BeforeAllocating(size_t size, size_t bytes);
  static void Poll();
  // For a tensor that no scope owns, such as packed weights. Only the process's limit applies.
  static void BeforeAllocatingOutsideScope(size_t size);

  // Why it threw: RESOURCE_EXHAUSTED or CANCELLED. The exception's own type does not survive
  // TorchScript.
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
