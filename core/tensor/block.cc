#include "core/tensor/block.h"

#include <sys/mman.h>

#include <cstdlib>
#include <limits>
#include <new>

#include "core/tensor/counters.h"
#include "core/tensor/prefault.h"

namespace torchd {
namespace {

std::atomic<size_t> mapped_bytes = 0;

}  // namespace

int64_t MappedTensorBytes() { return static_cast<int64_t>(mapped_bytes.load()); }

Block* Block::Allocate(size_t capacity) {
  if (capacity > std::numeric_limits<size_t>::max() / 2) return nullptr;
  const size_t total = sizeof(Block) + capacity;
  void* memory = nullptr;
  if (capacity >= kMappedSize) {
    memory = MapBuffer(total);
    if (memory == nullptr) return nullptr;
    mapped_bytes += total;
  } else if (posix_memalign(&memory, alignof(Block), total) != 0) {
    return nullptr;
  }
  return new (memory) Block{.capacity = capacity};
}

void Block::Free(Block* block) {
  if (block->capacity >= kMappedSize) {
    mapped_bytes -= sizeof(Block) + block->capacity;
    munmap(block, sizeof(Block) + block->capacity);
  } else {
    std::free(block);
  }
}

}  // namespace torchd
