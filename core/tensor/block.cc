#include "core/tensor/block.h"

#include <sys/mman.h>

#include <cstdlib>
#include <limits>
#include <new>

#include "core/tensor/counters.h"

namespace torchd {
namespace {

// Blocks this large are mmapped, so they can use huge pages and go back to the system when freed.
constexpr size_t kMappedSize = size_t{2} << 20U;

std::atomic<size_t> mapped_bytes = 0;

}  // namespace

int64_t MappedTensorBytes() { return static_cast<int64_t>(mapped_bytes.load()); }

Block* Block::Allocate(size_t capacity) {
  if (capacity > std::numeric_limits<size_t>::max() / 2) return nullptr;
  const size_t total = sizeof(Block) + capacity;
  void* memory = nullptr;
  if (capacity >= kMappedSize) {
    memory = mmap(nullptr, total, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return nullptr;
    madvise(memory, total, MADV_HUGEPAGE);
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
