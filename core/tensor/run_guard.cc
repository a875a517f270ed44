#include "core/tensor/run_guard.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

#include "core/base/text.h"
#include "core/tensor/counters.h"

namespace torchd {
namespace {

// Summing all threads' tensors takes a lock, so a run does so only each time it grows by this much.
constexpr size_t kUncheckedBytes = size_t{4} << 20U;

thread_local RunGuard* current_guard = nullptr;

}  // namespace

RunGuard::RunGuard(const RunLimits& limits)
    : limits_(limits), outer_(std::exchange(current_guard, this)) {}

RunGuard::~RunGuard() { current_guard = outer_; }

void RunGuard::BeforeAllocating(size_t size, size_t bytes) {
  RunGuard* const guard = current_guard;
  if (guard != nullptr && guard->verdict_.ok()) guard->verdict_ = guard->CheckMemory(size, bytes);
  Poll();
}

void RunGuard::BeforeAllocatingOutsideScope(size_t size) {
  RunGuard* const guard = current_guard;
  if (guard == nullptr || !guard->verdict_.ok()) return;
  guard->verdict_ = guard->CheckRoomInProcess(size);
  if (!guard->verdict_.ok()) Poll();
}

void RunGuard::Poll() {
  RunGuard* const guard = current_guard;
  if (guard == nullptr) return;
  absl::Status& verdict = guard->verdict_;
  if (verdict.ok() && guard->limits_.is_abandoned && guard->limits_.is_abandoned())
    verdict = absl::CancelledError("the run was stopped, as nobody waits for it");
  if (!verdict.ok()) throw std::runtime_error(std::string(verdict.message()));
}

absl::Status RunGuard::CheckMemory(size_t size, size_t bytes) {
  if (limits_.max_bytes > 0 && bytes > limits_.max_bytes) {
    return ResourceExhausted("the run was stopped, as its tensors would take ", HumanBytes(bytes),
                             ", and max_run_memory is ", HumanBytes(limits_.max_bytes));
  }
  if (bytes < checked_bytes_ + kUncheckedBytes) return absl::OkStatus();
  checked_bytes_ = bytes;
  return CheckRoomInProcess(size);
}

absl::Status RunGuard::CheckRoomInProcess(size_t size) const {
  if (limits_.max_bytes_in_process == INT64_MAX) return absl::OkStatus();
  const int64_t left = std::max<int64_t>(limits_.max_bytes_in_process - LiveTensorBytes(), 0);
  if (std::cmp_less_equal(size, left)) return absl::OkStatus();
  return kShortOfMemory.AddTo(ResourceExhausted("out of memory allocating ", HumanBytes(size),
                                                ": the daemon's limit leaves ", HumanBytes(left)));
}

}  // namespace torchd
