#include "client/cpp/delta.h"

#include <utility>

#include "core/format/chunks.h"
#include "core/format/sha256.h"

namespace torchd::client {
namespace {

// Ranges are kept short, so that the server copies while the client cuts, and sees no stall.
constexpr int64_t kMaxRange = int64_t{16} << 20U;

}  // namespace

Delta::Delta(v1::ListChunksResponse stored) : stored_(std::move(stored)) {
  if (stored_.bits() < kMinChunkBits || stored_.bits() > kMaxChunkBits) return;
  for (int file = 0; file < stored_.files_size(); ++file) {
    int64_t offset = 0;
    for (std::string_view keys = stored_.files(file).chunks(); keys.size() >= kChunkKeySize;
         keys.remove_prefix(kChunkKeySize)) {
      by_key_.emplace(keys.substr(0, kChunkKeySize), chunks_.size());
      key_starts_.insert(keys.substr(0, kChunkKeyStartSize));
      chunks_.push_back({keys.substr(0, kChunkKeySize), file, offset});
      offset += ChunkSizeIn(keys);
    }
  }
}

absl::StatusOr<std::string> Delta::Encode(const ByteSource& file, const Sink& sink) const {
  Sha256 hash;
  // One of these two is pending at a time.
  std::string data;
  v1::StoredRange range;
  size_t next = 0;  // the chunk that would continue the range
  const auto flush = [&] {
    if (range.size() > 0) return sink.range(std::exchange(range, {}));
    return data.empty() ? absl::OkStatus() : sink.data(std::exchange(data, {}));
  };
  const auto add = [&](std::string_view chunk) -> absl::Status {
    hash.Update(chunk);
    if (chunks_.empty()) return sink.data(std::string(chunk));
    const std::string key = key_starts_.contains(ChunkKeyStart(chunk)) ? ChunkKey(chunk) : "";
    const auto found = by_key_.find(key);
    const bool continues = range.size() > 0 && range.size() < kMaxRange && next < chunks_.size() &&
                           chunks_[next].key == key && chunks_[next].offset > 0;
    if (found == by_key_.end()) {
      if (range.size() > 0 || data.size() + chunk.size() > kChunkSize) {
        ABSL_RETURN_IF_ERROR(flush());
      }
      data.reserve(kChunkSize);
      data += chunk;
      return absl::OkStatus();
    }
    if (!continues) {
      ABSL_RETURN_IF_ERROR(flush());
      next = found->second;
      range.set_sha256(stored_.files(chunks_[next].file).sha256());
      range.set_offset(chunks_[next].offset);
    }
    range.set_size(range.size() + std::ssize(chunk));
    ++next;
    return absl::OkStatus();
  };
  ABSL_RETURN_IF_ERROR(chunks_.empty() ? ForEachChunk(file, add)
                                       : ForEachCutChunk(file, stored_.bits(), add));
  ABSL_RETURN_IF_ERROR(flush());
  return hash.Finish();
}

}  // namespace torchd::client
