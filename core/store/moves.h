// Records never change, so when compaction moves a blob's bytes, the manifest says where they went.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/store/records.h"

namespace torchd {

// Where a range of `blob` is now, in order. A range that has not moved gives one move, to itself.
// Parts that are no longer stored are left out.
std::vector<Move> Locate(const Moves& moves, const std::string& blob, uint64_t offset,
                         uint64_t size);

// Appends a move, or extends the last one if the new move continues it.
void AppendMove(Move move, std::vector<Move>& moves);

// Notes that the bytes of `file`, which has extents, are now in the blob `file.sha256`.
void MoveToOwnBlob(const StoredFile& file, Moves& moves);

}  // namespace torchd
