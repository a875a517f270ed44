// Keeps clients that do not read their replies from filling the daemon's memory.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "absl/time/time.h"

namespace torchd {

// When a transfer of that size counts as slow.
absl::Time SlowAfter(absl::Time start, uint64_t bytes);

// For all front ends together. There is none at first.
void SetUnsentLimit(uint64_t bytes);

// Counts a reply for as long as the result is held. `drop` is called at most once, on any thread,
// and never after the result is gone. It must not block, nor let go of the result itself.
using Unsent = std::shared_ptr<void>;
Unsent CountUnsent(uint64_t bytes, std::function<void()> drop);

// Drops slow replies until the rest are within the limit. True if a dropped one has gone since the
// last call, and so the allocator has memory to spare.
bool DropSlowReplies();

}  // namespace torchd
