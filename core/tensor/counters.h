// Counts of CPU tensor buffers (not handles).
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

namespace torchd {

enum class ScopeEvent : uint8_t {
  kCreatedInScope,
  kCreatedOutsideScope,
  kDisposedInScope,  // a scope owned the buffer when it was freed
  kDisposedOutsideScope,
  kAttached,
  kDetached,  // also by RegisterParameter, and by MoveToOuter with no outer scope
  kEscaped,   // still owned and alive when its scope ended
};
inline constexpr size_t kScopeEventCount = static_cast<size_t>(ScopeEvent::kEscaped) + 1;

struct ScopeCounters {
  std::array<int64_t, kScopeEventCount> counts{};

  int64_t operator[](ScopeEvent event) const { return counts[static_cast<size_t>(event)]; }
  int64_t created() const;
  int64_t disposed() const;
  int64_t live() const { return created() - disposed(); }

  ScopeCounters operator-(const ScopeCounters& earlier) const;
};

// The counts of the calling thread.
ScopeCounters ThreadScopeCounters();

// The sum over all threads, ended ones included.
ScopeCounters TotalScopeCounters();

// Measures the tensor bytes that the constructing thread has allocated, minus those it has freed,
// since construction. Any thread may read the meter.
class ByteMeter {
 public:
  ByteMeter();

  int64_t bytes() const { return counter_->load(std::memory_order_relaxed) - start_; }

 private:
  const std::atomic<int64_t>* counter_;
  int64_t start_;
};

// The total size of all live buffers.
int64_t LiveTensorBytes();

// The total size of the buffers, live or pooled, that come from mmap and not from malloc.
int64_t MappedTensorBytes();

void CountScopeEvent(ScopeEvent event, int64_t times = 1);
void CountTensorBytes(int64_t change);

}  // namespace torchd
