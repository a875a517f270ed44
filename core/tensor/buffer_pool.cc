#include "core/tensor/buffer_pool.h"

#include <algorithm>
#include <bit>

#include "absl/base/no_destructor.h"
#include "absl/log/absl_check.h"
#include "absl/synchronization/mutex.h"
#include "sanitizer/asan_interface.h"

#include "core/tensor/block.h"
#include "core/tensor/prefault.h"

namespace torchd {
namespace {

thread_local BufferPool* current_pool = nullptr;

struct Pools {
  absl::Mutex mutex;
  std::vector<const BufferPool*> all ABSL_GUARDED_BY(mutex);
};

Pools& GlobalPools() {
  static absl::NoDestructor<Pools> pools;
  return *pools;
}

// A block that was used lately is still in the CPU's caches, so it is preferred to one that fits
// better. That makes small convolutional networks 7% faster.
constexpr size_t kLeastWorthWarmth = size_t{32} << 10U;
constexpr size_t kLargestWarmBlock = size_t{4} << 20U;
constexpr size_t kMostWaste = 4;  // times the size that was asked for

struct Rounded {
  size_t index;
  size_t capacity;
};

// There are four size classes per power of two, so a new block is at most a quarter too large.
Rounded RoundUp(size_t size) {
  const size_t last = std::max<size_t>(size, 64) - 1;
  const size_t shift = std::bit_width(last) - 3;
  const size_t quarters = last >> shift;
  return {.index = (shift * 4) + quarters - 4, .capacity = (quarters + 1) << shift};
}

}  // namespace

BufferPool::BufferPool(size_t max_idle_bytes) : max_idle_bytes_(max_idle_bytes) {
  ABSL_CHECK(current_pool == nullptr);
  current_pool = this;
  Pools& pools = GlobalPools();
  const absl::MutexLock lock(pools.mutex);
  pools.all.push_back(this);
}

BufferPool::~BufferPool() {
  current_pool = nullptr;
  {
    Pools& pools = GlobalPools();
    const absl::MutexLock lock(pools.mutex);
    std::erase(pools.all, this);
  }
  CollectSent();
  ShrinkTo(0);
}

BufferPool* BufferPool::Current() { return current_pool; }

size_t BufferPool::TotalIdleBytes() {
  Pools& pools = GlobalPools();
  const absl::MutexLock lock(pools.mutex);
  size_t total = 0;
  for (const BufferPool* pool : pools.all) total += pool->idle_bytes();
  return total;
}

Block* BufferPool::Take(size_t size) {
  if (size > max_idle_bytes_) return Block::Allocate(size);
  CollectSent();
  const Rounded fitting = RoundUp(size);
  size_t index = fitting.index;
  if (size >= kLeastWorthWarmth) {
    const size_t last = RoundUp(std::min(kMostWaste * size, kLargestWarmBlock)).index;
    for (size_t i = index + 1; i <= last; ++i) {
      if (!classes_[i].idle.empty() &&
          (classes_[index].idle.empty() || classes_[i].last_use > classes_[index].last_use))
        index = i;
    }
  }
  SizeClass& size_class = classes_[index];
  size_class.last_use = ++clock_;
  if (size_class.idle.empty()) {
    Block* block = Block::Allocate(fitting.capacity);
    if (block != nullptr) block->home = this;
    return block;
  }
  Block* block = size_class.idle.back();
  size_class.idle.pop_back();
  ASAN_UNPOISON_MEMORY_REGION(block->data(), block->capacity);
  held_bytes_.store(held_bytes() - block->capacity, std::memory_order_relaxed);
  return block;
}

void BufferPool::Give(Block* block) {
  CollectSent();
  block->home == nullptr || block->capacity > max_idle_bytes_ ? Block::Free(block) : Keep(block);
}

void BufferPool::SendHome(Block* block) {
  if (BufferPool* const home = block->home; home != nullptr && block->capacity >= kMappedSize) {
    Pools& pools = GlobalPools();
    const absl::MutexLock lock(pools.mutex);
    if (std::ranges::count(pools.all, home) > 0 &&
        home->idle_bytes() + block->capacity <= home->max_idle_bytes_) {
      home->sent_.push_back(block);
      home->sent_bytes_ += block->capacity;
      return;
    }
  }
  Block::Free(block);
}

void BufferPool::CollectSent() {
  if (sent_bytes_.load(std::memory_order_relaxed) == 0) return;
  std::vector<Block*> sent;
  {
    const absl::MutexLock lock(GlobalPools().mutex);
    sent.swap(sent_);
    sent_bytes_ = 0;
  }
  for (Block* block : sent) Keep(block);
}

void BufferPool::Keep(Block* block) {
  ShrinkTo(max_idle_bytes_ - block->capacity);
  ASAN_POISON_MEMORY_REGION(block->data(), block->capacity);
  classes_[RoundUp(block->capacity).index].idle.push_back(block);
  held_bytes_.store(held_bytes() + block->capacity, std::memory_order_relaxed);
}

void BufferPool::ShrinkTo(size_t bytes) {
  while (held_bytes() > bytes) {
    std::vector<Block*>& stalest = std::ranges::min_element(classes_, {}, [](const SizeClass& c) {
                                     return c.idle.empty() ? UINT64_MAX : c.last_use;
                                   })->idle;
    held_bytes_.store(held_bytes() - stalest.back()->capacity, std::memory_order_relaxed);
    ASAN_UNPOISON_MEMORY_REGION(stalest.back()->data(), stalest.back()->capacity);
    Block::Free(stalest.back());
    stalest.pop_back();
  }
}

}  // namespace torchd
