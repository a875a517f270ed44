#include "core/store/compaction.h"

#include <algorithm>
#include <utility>

#include "core/format/derived_source.h"
#include "core/store/moves.h"

namespace torchd {
namespace {

// Each blob costs a descriptor while its file is open, and a request to a bucket.
constexpr size_t kMaxSharedBlobs = 128;

}  // namespace

uint64_t DiskUsage::Add(const std::string& blob, uint64_t offset, uint64_t size) {
  if (size == 0) return 0;
  std::map<uint64_t, uint64_t>& ends = ends_[blob];
  uint64_t end = offset + size;
  uint64_t had = 0;
  auto range = ends.upper_bound(offset);
  if (range != ends.begin() && std::prev(range)->second >= offset) --range;
  for (; range != ends.end() && range->first <= end; range = ends.erase(range)) {
    had += range->second - range->first;
    offset = std::min(offset, range->first);
    end = std::max(end, range->second);
  }
  ends.emplace(offset, end);
  return end - offset - had;
}

uint64_t DiskUsage::Add(const VersionRecord& record) {
  uint64_t added = 0;
  for (const StoredFile* file : record.files()) {
    if (file->extents.empty()) added += Add(file->sha256, 0, file->size);
    for (const Extent& extent : file->extents)
      added += Add(extent.blob, extent.offset, extent.size);
  }
  return added;
}

uint64_t DiskUsage::Add(const DiskUsage& other) {
  uint64_t added = 0;
  for (const auto& [blob, ends] : other.ends_) {
    for (const auto& [start, end] : ends) added += Add(blob, start, end - start);
  }
  return added;
}

Moves DiskUsage::Locate(const Moves& moves) const {
  Moves located;
  for (const auto& [blob, ends] : ends_) {
    for (const auto& [start, end] : ends)
      std::ranges::move(torchd::Locate(moves, blob, start, end - start),
                        std::back_inserter(located[blob]));
  }
  return located;
}

absl::StatusOr<Compaction> Compaction::Copy(Store& store, std::string_view model,
                                            const Moves& moves, const DiskUsage& used,
                                            const std::set<std::string>& whole) {
  DiskUsage live;  // of the blobs that hold the bytes now
  std::map<std::string, uint64_t> live_bytes;
  for (const auto& [blob, parts] : used.Locate(moves)) {
    for (const Move& part : parts) {
      if (!whole.contains(part.to)) live_bytes[part.to] += live.Add(part.to, part.at, part.size);
    }
  }
  std::vector<std::string> chosen;
  std::vector<std::pair<uint64_t, std::string>> others;
  for (const auto& [blob, bytes] : live_bytes) {
    const absl::StatusOr<uint64_t> size = store.SizeOfBlob(model, blob);
    if (size.ok() && bytes < *size / 2) chosen.push_back(blob);
    if (size.ok() && bytes >= *size / 2) others.emplace_back(bytes, blob);
  }
  if (others.size() > kMaxSharedBlobs) {
    std::ranges::sort(others);
    for (size_t i = 0; i + (kMaxSharedBlobs / 2) < others.size(); ++i)
      chosen.push_back(others[i].second);
  }

  Compaction compaction;
  if (chosen.empty()) return compaction;
  ABSL_ASSIGN_OR_RETURN(compaction.blob_, store.Stage("compacted"));
  StagedBlob& copy = *compaction.blob_;
  Moves ranges = live.Locate({});
  for (const std::string& blob : chosen) {
    ABSL_ASSIGN_OR_RETURN(const SharedBytes bytes, store.OpenBlob(model, blob));
    for (Move& range : compaction.copied_[blob] = std::move(ranges[blob])) {
      range.at = copy.size();
      ABSL_RETURN_IF_ERROR(ForEachChunk(*Slice(bytes, range.offset, range.size),
                                        [&](std::string_view part) { return copy.Append(part); }));
    }
  }
  for (auto& [blob, parts] : compaction.copied_) {
    for (Move& part : parts) part.to = copy.Finish().sha256;
  }
  return compaction;
}

Moves Compaction::Apply(const Moves& moves, const DiskUsage& used) const {
  Moves next;
  for (const auto& [blob, parts] : used.Locate(moves)) {
    std::vector<Move> now;
    for (const Move& part : parts) {
      std::vector<Move> copies = Locate(copied_, part.to, part.at, part.size);
      // Bytes that came into use after the copy was made stay where they are.
      if (copies.size() != 1 || copies[0].size != part.size) copies = {part};
      AppendMove({part.offset, part.size, copies[0].to, copies[0].at}, now);
    }
    const auto stays = [&](const Move& move) { return move.to == blob && move.at == move.offset; };
    if (now.empty() || !std::ranges::all_of(now, stays)) next[blob] = std::move(now);
  }
  return next;
}

}  // namespace torchd
