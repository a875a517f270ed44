#include "core/serving/census.h"

#include <algorithm>
#include <map>
#include <utility>

namespace torchd {

Census::Ticket Census::Add(const std::string& model, int64_t number) {
  const absl::MutexLock lock(mutex_);
  return entries_.insert(entries_.end(), {model, number, ByteMeter()});
}

void Census::Complete(Ticket ticket, const LiveVersion& version) {
  const absl::MutexLock lock(mutex_);
  ticket->version = &version;
}

void Census::Remove(Ticket ticket) {
  const absl::MutexLock lock(mutex_);
  entries_.erase(ticket);
}

std::vector<VersionMemory> Census::Take() const {
  std::map<std::pair<std::string, int64_t>, VersionMemory> sums;
  const absl::MutexLock lock(mutex_);
  for (const auto& [model, number, reading, live] : entries_) {
    VersionMemory& sum = sums.try_emplace({model, number}, model, number).first->second;
    if (live == nullptr) {
      sum.weight_bytes += std::max<int64_t>(reading.bytes(), 0);
      continue;
    }
    sum.device = live->version.config.device;
    sum.weight_bytes += static_cast<int64_t>(live->version.prepared->weight_bytes());
    sum.open_streams += live->open_streams;
    sum.stream_bytes += live->stream_bytes;
    sum.is_loading = sum.is_loading && !live->was_published;
  }
  std::vector<VersionMemory> versions;
  versions.reserve(sums.size());
  for (auto& [key, sum] : sums) versions.push_back(std::move(sum));
  return versions;
}

}  // namespace torchd
