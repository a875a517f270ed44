// Keeps clients that do not read their replies from filling the daemon's memory.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "absl/time/time.h"

namespace torchd {

// The time after which a transfer of `bytes` that began at `start` counts as slow.
absl::Time SlowAfter(absl::Time start, uint64_t bytes);

// Sets the limit on unsent replies, summed over all front ends. The default is no limit.
void SetUnsentLimit(uint64_t bytes);

// Counts a reply as unsent until the result is destroyed. Until then `drop` may be called, once, on
// any thread. `drop` must not block or destroy the result.
using Unsent = std::shared_ptr<void>;
Unsent CountUnsent(uint64_t bytes, std::function<void()> drop);

// Drops slow replies until the rest are within the limit. Returns true if a dropped reply has been
// freed since the last call, so that the allocator has memory to return to the system.
bool DropSlowReplies();

}  // namespace torchd
