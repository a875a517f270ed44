#include "core/serving/census.h"

#include <algorithm>
#include <map>
#include <utility>

namespace torchd {
namespace {

class WeightCount {
 public:
  // Returns the bytes that had not been counted yet.
  int64_t Add(const Version& version) {
    const size_t before = footprint_.bytes();
    if (prepared_.insert(version.prepared.get()).second)
      version.prepared->weights().AddTo(footprint_);
    version.AddTermsTo(footprint_);
    return static_cast<int64_t>(footprint_.bytes() - before);
  }

 private:
  Footprint footprint_;
  absl::flat_hash_set<const PreparedModule*> prepared_;
};

}  // namespace

Census::Ticket Census::Add(const std::string& model, int64_t number) {
  const absl::MutexLock lock(mutex_);
  return entries_.insert(entries_.end(), {model, number, ByteMeter()});
}

void Census::Complete(Ticket ticket, const LiveVersion& version) {
  const auto weight_bytes = static_cast<int64_t>(version.version.WeightBytes());
  const absl::MutexLock lock(mutex_);
  ticket->version = &version;
  ticket->weight_bytes = weight_bytes;
}

void Census::Remove(Ticket ticket) {
  const absl::MutexLock lock(mutex_);
  entries_.erase(ticket);
}

MemoryInUse Census::Take() const {
  const absl::MutexLock lock(mutex_);
  std::map<std::string, std::multimap<int64_t, const Entry*>> by_model;
  for (const Entry& entry : entries_) by_model[entry.model].emplace(entry.number, &entry);

  MemoryInUse memory;
  WeightCount on_cpu;
  for (const auto& [model, entries] : by_model) {
    WeightCount of_model;
    for (const auto& [number, entry] : entries) {
      if (entry == entries.lower_bound(number)->second) memory.versions.push_back({model, number});
      VersionMemory& sum = memory.versions.back();
      const LiveVersion* const live = entry->version;
      if (live == nullptr) {
        const int64_t so_far = std::max<int64_t>(entry->reading.bytes(), 0);
        for (int64_t* bytes : {&sum.weight_bytes, &sum.added_bytes, &memory.weight_bytes})
          *bytes += so_far;
        continue;
      }
      sum.device = live->version.config->device;
      sum.weight_bytes = std::max(sum.weight_bytes, entry->weight_bytes);
      sum.added_bytes += of_model.Add(live->version);
      if (sum.device == "cpu") memory.weight_bytes += on_cpu.Add(live->version);
      sum.open_streams += live->open_streams;
      sum.stream_bytes += live->stream_bytes;
      sum.is_loading = sum.is_loading && !live->was_published;
    }
  }
  return memory;
}

}  // namespace torchd
