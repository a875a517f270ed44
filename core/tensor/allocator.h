// The CPU allocator through which scopes see tensor buffers.
#pragma once

#include "c10/core/Allocator.h"

namespace torchd {

struct Block;

// Makes it LibTorch's CPU allocator. Scope does this itself, but buffers made earlier are not
// counted, and LibTorch does not lock the change: call it first thing in main(). Idempotent.
void InstallScopeAllocator();

// The block behind `data`; null if it is empty, shared copy-on-write, or another allocator's.
Block* BlockOf(const c10::DataPtr& data);

}  // namespace torchd
