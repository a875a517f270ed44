#include "core/tensor/prefault.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>

#include "core/tensor/side_by_side.h"

namespace torchd {
namespace {

// MADV_POPULATE_WRITE, which older headers lack. Kernels before 5.14 refuse it, which is harmless.
constexpr int kPopulate = 23;
// The background thread stays this far ahead, so that the two threads do not fault the same pages.
constexpr size_t kLead = 4 * kMappedSize;

void* MapPages(size_t size) {
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return nullptr;
  madvise(memory, size, MADV_HUGEPAGE);
  return memory;
}

// While it lives, its thread's mapped buffers are cut from one mapping.
struct Region {
  explicit Region(size_t bytes) : size(bytes / kMappedSize * kMappedSize) {
    if (size > 0) start = static_cast<char*>(MapPages(size));
    if (start == nullptr) size = 0;
    of_thread = this;
  }
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  ~Region() {
    of_thread = nullptr;
    if (used < size) munmap(start + used, size - used);
  }

  inline static thread_local Region* of_thread = nullptr;
  char* start = nullptr;
  size_t size;
  std::atomic<size_t> used = 0;
};

}  // namespace

void* MapBuffer(size_t size) {
  const auto page = static_cast<size_t>(getpagesize());
  const size_t pages = (size + page - 1) / page * page;
  Region* const region = Region::of_thread;
  if (region == nullptr || pages > region->size - region->used) return MapPages(size);
  return region->start + region->used.fetch_add(pages);
}

void RunInOneMapping(size_t bytes, absl::FunctionRef<void()> work) {
  Region region(bytes);  // NOLINT(misc-const-correctness): MapBuffer changes it
  work();
}

void RunWithPrefaulting(size_t bytes, absl::FunctionRef<void()> work) {
  Region region(bytes);
  if (region.size == 0) return work();

  std::atomic<bool> has_ended = false;
  const auto use = [&] {
    work();
    has_ended = true;
  };
  const auto populate = [&] {
    for (size_t start = 0; !has_ended; start += kMappedSize) {
      start = std::max(start, (region.used + kLead) / kMappedSize * kMappedSize);
      if (start >= region.size || madvise(region.start + start, kMappedSize, kPopulate) != 0)
        return;
    }
  };
  RunSideBySide(use, populate);
}

}  // namespace torchd
