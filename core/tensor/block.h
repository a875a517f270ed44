// The memory behind one tensor buffer. Internal to core/tensor.
#pragma once

#include <atomic>
#include <cstddef>

namespace torchd {

class BufferPool;
class Ledger;

// The header that precedes the data. oneDNN needs a DataPtr's context to equal its data pointer, so
// this is the only place where a buffer can record its owner.
struct alignas(64) Block {
  size_t capacity = 0;
  size_t size = 0;
  std::atomic<Ledger*> ledger = nullptr;
  BufferPool* home = nullptr;  // the pool that made it, which may be gone

  // Null when the system has no memory left.
  static Block* Allocate(size_t capacity);
  static void Free(Block* block);

  static Block* OfData(void* data) { return static_cast<Block*>(data) - 1; }
  void* data() { return this + 1; }
};

}  // namespace torchd
