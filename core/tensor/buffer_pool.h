#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace torchd {

struct Block;

// While a pool exists, scopes on its thread reuse freed buffers. Only that thread uses the pool, so
// it seldom takes a lock. A full pool evicts buffers of the least recently used size.
class BufferPool {
 public:
  // REQUIRES: the thread has no pool.
  explicit BufferPool(size_t max_idle_bytes);
  BufferPool(const BufferPool&) = delete;
  BufferPool& operator=(const BufferPool&) = delete;
  ~BufferPool();

  static BufferPool* Current();

  // The sum of idle_bytes() over all pools. Thread-safe.
  static size_t TotalIdleBytes();

  size_t idle_bytes() const { return held_bytes() + sent_bytes_.load(std::memory_order_relaxed); }

  // While this is on, the thread takes from the pool outside scopes too.
  void set_serves_all(bool on) { serves_all_ = on; }
  bool serves_all() const { return serves_all_; }

  // A block of at least `size` bytes; null when the system has no memory left.
  Block* Take(size_t size);

  // Keeps or frees a block that any pool's Take returned.
  void Give(Block* block);

  // For a thread that has no pool, such as one that has sent a reply. A large block goes back to
  // its pool if that has room, as new pages are slow to fill. Any other block is freed.
  static void SendHome(Block* block);

 private:
  struct SizeClass {
    std::vector<Block*> idle;
    uint64_t last_use = 0;
  };

  size_t held_bytes() const { return held_bytes_.load(std::memory_order_relaxed); }
  void Keep(Block* block);
  void CollectSent();
  void ShrinkTo(size_t bytes);

  const size_t max_idle_bytes_;
  std::atomic<size_t> held_bytes_ = 0;  // in `classes_`
  std::atomic<size_t> sent_bytes_ = 0;  // in `sent_`
  std::vector<Block*> sent_;            // guarded by the lock of the list of pools
  bool serves_all_ = false;
  uint64_t clock_ = 0;
  std::array<SizeClass, 256> classes_;
};

}  // namespace torchd
