#include "core/store/moves.h"

#include <algorithm>
#include <utility>

namespace torchd {

std::vector<Move> Locate(const Moves& moves, const std::string& blob, uint64_t offset,
                         uint64_t size) {
  const auto moved = moves.find(blob);
  if (moved == moves.end()) return {{offset, size, blob, offset}};
  const auto end_of = [](const Move& move) { return move.offset + move.size; };
  std::vector<Move> parts;
  for (auto move = std::ranges::upper_bound(moved->second, offset, {}, end_of);
       move != moved->second.end() && move->offset < offset + size; ++move) {
    const uint64_t start = std::max(offset, move->offset);
    parts.push_back({start, std::min(offset + size, end_of(*move)) - start, move->to,
                     move->at + (start - move->offset)});
  }
  return parts;
}

void AppendMove(Move move, std::vector<Move>& moves) {
  Move* const last = moves.empty() ? nullptr : &moves.back();
  if (last != nullptr && last->to == move.to && last->offset + last->size == move.offset &&
      last->at + last->size == move.at) {
    last->size += move.size;
  } else if (move.size > 0) {
    moves.push_back(std::move(move));
  }
}

void MoveToOwnBlob(const StoredFile& file, Moves& moves) {
  for (uint64_t at = 0; const Extent& extent : file.extents) {
    const uint64_t end = extent.offset + extent.size;
    std::vector<Move> laid;
    for (Move& move : Locate(moves, extent.blob, 0, extent.offset))
      AppendMove(std::move(move), laid);
    AppendMove({extent.offset, extent.size, file.sha256, at}, laid);
    for (Move& move : Locate(moves, extent.blob, end, INT64_MAX - end))
      AppendMove(std::move(move), laid);
    moves[extent.blob] = std::move(laid);
    at += extent.size;
  }
}

}  // namespace torchd
