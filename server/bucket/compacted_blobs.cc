#include "server/bucket/compacted_blobs.h"

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "core/format/derived_source.h"
#include "core/store/moves.h"

namespace torchd {
namespace {

using Pieces = std::multimap<uint64_t, SharedBytes>;  // by offset; they may overlap

// Null if the pieces leave a gap.
SharedBytes Join(const Pieces& pieces, uint64_t size) {
  std::vector<SharedBytes> parts;
  uint64_t end = 0;
  for (const auto& [offset, bytes] : pieces) {
    if (offset > end) return nullptr;
    if (const uint64_t overlap = end - offset; overlap < bytes->size())
      end += parts.emplace_back(Slice(bytes, overlap, bytes->size() - overlap))->size();
  }
  return end == size ? Concatenate(std::move(parts)) : nullptr;
}

}  // namespace

std::map<std::string, SharedBytes> CompactedBlobsAtHand(const Envelope& before, const Envelope& now,
                                                        BlobCache& cache) {
  std::map<std::string, Pieces> pieces;
  for (const auto& [blob, moves] : now.manifest.moves) {
    for (const Move& move : moves) {
      if (before.files.contains(move.to) || !now.files.contains(move.to)) continue;
      for (const Move& old : Locate(before.manifest.moves, blob, move.offset, move.size)) {
        if (const SharedBytes copy = cache.Find(old.to))
          pieces[move.to].emplace(move.at + (old.offset - move.offset),
                                  Slice(copy, old.at, old.size));
      }
    }
  }
  std::map<std::string, SharedBytes> blobs;
  for (const auto& [digest, its_pieces] : pieces) {
    if (SharedBytes joined = Join(its_pieces, now.files.at(digest).size))
      blobs[digest] = std::move(joined);
  }
  return blobs;
}

}  // namespace torchd
