// The CPU allocator through which scopes see tensor buffers.
#pragma once

#include "c10/core/Allocator.h"

namespace torchd {

struct Block;

// Installs the allocator in LibTorch. Idempotent. Call it first in main(): Scope also calls it, but
// earlier buffers are not counted, and LibTorch changes its allocator without a lock.
void InstallScopeAllocator();

// The block behind `data`; null if it is empty, shared copy-on-write, or another allocator's.
Block* BlockOf(const c10::DataPtr& data);

}  // namespace torchd
