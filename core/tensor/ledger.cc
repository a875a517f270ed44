#include "core/tensor/ledger.h"

#include <algorithm>

#include "core/tensor/counters.h"

namespace torchd {

Ledger*& Ledger::Current() {
  thread_local Ledger* current = nullptr;
  return current;
}

void Ledger::Add(size_t bytes) {
  const absl::MutexLock lock(mutex_);
  ++buffers_;
  bytes_.store(this->bytes() + bytes, std::memory_order_relaxed);
  usage_.peak_bytes = std::max(usage_.peak_bytes, this->bytes());
}

bool Ledger::Remove(size_t bytes) {
  absl::ReleasableMutexLock lock(mutex_);
  --buffers_;
  bytes_.store(this->bytes() - bytes, std::memory_order_relaxed);
  if (open_) return true;
  if (account_ != nullptr) account_->live_bytes -= bytes;
  const bool empty = buffers_ == 0;
  lock.Release();
  if (empty) delete this;
  return false;
}

void Ledger::NoteFailedAllocation(size_t bytes) {
  const absl::MutexLock lock(mutex_);
  usage_.failed_allocation_bytes = bytes;
}

ScopeUsage Ledger::Close() {
  absl::ReleasableMutexLock lock(mutex_);
  open_ = false;
  usage_.escaped_bytes = bytes_;
  const ScopeUsage usage = usage_;
  const bool empty = buffers_ == 0;
  if (!empty) {
    CountScopeEvent(ScopeEvent::kEscaped, buffers_);
    if (account_ != nullptr) account_->live_bytes += bytes_;
  }
  lock.Release();
  if (empty) delete this;
  return usage;
}

}  // namespace torchd
