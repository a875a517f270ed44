// Counts of CPU tensor buffers (not handles). docs/scopes.md says which event raises which.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace torchd {

enum class ScopeEvent : uint8_t {
  kCreatedInScope,
  kCreatedOutsideScope,
  kDisposedInScope,
  kDisposedOutsideScope,
  kAttached,
  kDetached,
  kEscaped,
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

// What happened on the calling thread.
ScopeCounters ThreadScopeCounters();

// The sum over all threads, ended ones included.
ScopeCounters TotalScopeCounters();

void CountScopeEvent(ScopeEvent event, int64_t times = 1);

}  // namespace torchd
