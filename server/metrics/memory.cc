#include "server/metrics/memory.h"

#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <fstream>

#include "core/tensor/buffer_pool.h"
#include "core/tensor/counters.h"

namespace torchd {
namespace {

struct Usage {
  int64_t resident = 0;
  int64_t in_files = 0;     // the file-backed part of `resident`
  int64_t allocated = 0;    // by malloc, or mapped for tensors
  int64_t malloc_free = 0;  // whether resident or not

  int64_t anonymous() const { return resident - in_files; }
  int64_t unallocated() const { return anonymous() - allocated; }
};

std::atomic<int64_t> anonymous_at_start = 0;
std::atomic<int64_t> unallocated_at_start = 0;
std::atomic<int64_t> unallocated_after_trim = 0;

Usage ReadUsage() {
  Usage usage;
  int64_t virtual_pages = 0;
  std::ifstream("/proc/self/statm") >> virtual_pages >> usage.resident >> usage.in_files;
  usage.resident *= getpagesize();
  usage.in_files *= getpagesize();
  const struct mallinfo2 heap = mallinfo2();
  usage.allocated = static_cast<int64_t>(heap.uordblks + heap.hblkhd) + MappedTensorBytes();
  usage.malloc_free = static_cast<int64_t>(heap.fordblks);
  return usage;
}

void AddHolders(const VersionMemory& version, const ModelStatus* status,
                v1::GetMemoryResponse::Version& report) {
  const int64_t number = version.number;
  const auto add = [&](bool holds, const char* holder) {
    if (holds) report.add_held_by(holder);
  };
  if (status != nullptr && status->Resident(number) != nullptr) {
    const Manifest& manifest = status->manifest;
    add(manifest.current() == number, "current");
    add(manifest.canary.version == number, "canary");
    add(manifest.shadow.version == number, "shadow");
    add(std::ranges::any_of(manifest.labels,
                            [&](const auto& label) { return label.second == number; }),
        "label");
    add(std::ranges::count(manifest.warm, number) > 0, "warm");
    add(std::ranges::count(manifest.folders.offered, number) > 0, "version_policy");
  }
  add(version.open_streams > 0, "streams");
  add(report.held_by_size() == 0, version.is_loading ? "loading" : "requests");
}

}  // namespace

void MarkProgramMemory() {
  // Turn fast bins off. A small chunk in one separates large free chunks from the top of a thread's
  // heap. malloc_trim would merge them into the top, which it releases only for the main thread.
  mallopt(M_MXFAST, 0);
  malloc_trim(0);
  const Usage usage = ReadUsage();
  anonymous_at_start = usage.anonymous();
  unallocated_at_start = unallocated_after_trim = usage.unallocated();
}

v1::GetMemoryResponse MeasureMemory(const Registry& registry) {
  v1::GetMemoryResponse memory;
  const MemoryInUse in_use = registry.census().Take();
  memory.set_weight_bytes(in_use.weight_bytes);
  int64_t each_apart = 0;
  for (const VersionMemory& version : in_use.versions) {
    v1::GetMemoryResponse::Version& report = *memory.add_versions();
    report.set_model(version.model);
    report.set_version(version.number);
    report.set_device(version.device);
    report.set_weight_bytes(version.weight_bytes);
    report.set_added_bytes(version.added_bytes);
    report.set_open_streams(version.open_streams);
    report.set_stream_bytes(version.stream_bytes);
    const auto model = registry.Find(version.model);
    AddHolders(version, model.ok() ? (*model)->status().get() : nullptr, report);
    if (version.device == "cpu") each_apart += version.weight_bytes;
    memory.set_stream_bytes(memory.stream_bytes() + version.stream_bytes);
  }
  memory.set_shared_bytes(std::max<int64_t>(each_apart - in_use.weight_bytes, 0));
  memory.set_pool_bytes(static_cast<int64_t>(BufferPool::TotalIdleBytes()));
  memory.set_open_uploads(registry.census().open_uploads);
  memory.set_upload_bytes(registry.census().upload_bytes);
  memory.set_other_tensor_bytes(
      std::max<int64_t>(LiveTensorBytes() - memory.weight_bytes() - memory.stream_bytes(), 0));

  const Usage usage = ReadUsage();
  memory.set_resident_bytes(usage.resident);
  memory.set_program_bytes(usage.in_files + anonymous_at_start);
  // malloc does not say which of its free pages are resident. They are taken to be what the process
  // has grown by, beyond what it has allocated.
  memory.set_slack_bytes(
      std::clamp<int64_t>(usage.unallocated() - unallocated_at_start, 0, usage.malloc_free));
  int64_t explained = 0;
  for (const auto& [name, bytes] : PartsOf(memory)) explained += bytes;
  memory.set_unexplained_bytes(usage.resident - explained);
  return memory;
}

std::array<std::pair<const char*, int64_t>, 8> PartsOf(const v1::GetMemoryResponse& memory) {
  return {{{"weights", memory.weight_bytes()},
           {"pools", memory.pool_bytes()},
           {"streams", memory.stream_bytes()},
           {"uploads", memory.upload_bytes()},
           {"other_tensors", memory.other_tensor_bytes()},
           {"program", memory.program_bytes()},
           {"slack", memory.slack_bytes()},
           {"unexplained", memory.unexplained_bytes()}}};
}

void ReturnFreedMemory(Registry& registry) {
  // After a flood of requests, malloc would keep pages that then count against the limit for good.
  const int64_t spare = registry.budget().spare();
  const bool keeps_too_much =
      spare != INT64_MAX && ReadUsage().unallocated() - unallocated_after_trim > spare;
  if (!registry.census().TakeFreed() && !keeps_too_much) return;
  malloc_trim(0);
  // Pages that are allocated, but not touched yet, make the figure too low for a while.
  unallocated_after_trim = std::max<int64_t>(ReadUsage().unallocated(), unallocated_at_start);
}

}  // namespace torchd
