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

struct Region {
  char* start = nullptr;
  size_t size = 0;
  std::atomic<size_t> used = 0;
};

thread_local Region* region_of_thread = nullptr;

void* MapPages(size_t size) {
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return nullptr;
  madvise(memory, size, MADV_HUGEPAGE);
  return memory;
}

}  // namespace

void* MapBuffer(size_t size) {
  const auto page = static_cast<size_t>(getpagesize());
  const size_t pages = (size + page - 1) / page * page;
  Region* const region = region_of_thread;
  if (region == nullptr || pages > region->size - region->used) return MapPages(size);
  return region->start + region->used.fetch_add(pages);
}

void RunWithPrefaulting(size_t bytes, absl::FunctionRef<void()> work) {
  Region region{.size = bytes / kMappedSize * kMappedSize};
  if (region.size > 0) region.start = static_cast<char*>(MapPages(region.size));
  if (region.start == nullptr) return work();

  std::atomic<bool> has_ended = false;
  const auto use = [&] {
    region_of_thread = &region;
    work();
    region_of_thread = nullptr;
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
  if (region.used < region.size) munmap(region.start + region.used, region.size - region.used);
}

}  // namespace torchd
