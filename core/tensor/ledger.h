// Counts the buffers that one scope owns. Internal to core/tensor.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/synchronization/mutex.h"

#include "core/tensor/scope.h"

namespace torchd {

// Escaped buffers still point here after the scope has ended, so a ledger deletes itself once it is
// closed and empty. Thread-safe: any thread may free a buffer.
class Ledger {
 public:
  explicit Ledger(std::shared_ptr<EscapeAccount> account) : account_(std::move(account)) {}

  // The ledger of the calling thread's innermost scope, or null.
  static Ledger*& Current();

  // REQUIRES: not closed.
  void Add(size_t bytes);

  // Returns whether the ledger was still open. May delete the ledger.
  bool Remove(size_t bytes);

  void NoteFailedAllocation(size_t bytes);

  size_t bytes() const { return bytes_.load(std::memory_order_relaxed); }

  // May delete the ledger.
  ScopeUsage Close();

 private:
  ~Ledger() = default;

  const std::shared_ptr<EscapeAccount> account_;
  absl::Mutex mutex_;
  bool open_ ABSL_GUARDED_BY(mutex_) = true;
  int64_t buffers_ ABSL_GUARDED_BY(mutex_) = 0;
  std::atomic<size_t> bytes_ = 0;  // written only under the mutex
  ScopeUsage usage_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace torchd
