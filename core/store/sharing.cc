#include "core/store/sharing.h"

#include <algorithm>

#include "core/format/checksum.h"
#include "core/store/extents.h"

namespace torchd {

void ExtentIndex::Add(std::vector<Extent> extents,
                      std::function<absl::StatusOr<SharedBytes>()> open) {
  File& file = files_.emplace_back(File{.extents = std::move(extents), .open = std::move(open)});
  for (uint64_t start = 0; const Extent& extent : file.extents) {
    by_size_and_checksum_[{extent.size, extent.checksum}].push_back({&file, file.starts.size()});
    file.starts.push_back(start);
    start += extent.size;
  }
}

bool ExtentIndex::Has(const Extent& extent) const {
  const auto found = by_size_and_checksum_.find({extent.size, extent.checksum});
  return found != by_size_and_checksum_.end() &&
         std::ranges::any_of(found->second, [&](const Entry& entry) {
           return entry.file->extents[entry.position] == extent;
         });
}

std::optional<Extent> ExtentIndex::Find(std::string_view bytes, uint64_t checksum,
                                        size_t position) {
  const auto found = by_size_and_checksum_.find({bytes.size(), checksum});
  if (found == by_size_and_checksum_.end()) return std::nullopt;
  File& file = *found->second[0].file;
  if (position >= file.extents.size() || file.extents[position].checksum != checksum ||
      file.extents[position].size != bytes.size())
    position = found->second[0].position;
  if (file.open != nullptr) file.bytes = std::exchange(file.open, nullptr)().value_or(nullptr);
  buffer_.resize(bytes.size());
  if (file.bytes == nullptr || !file.bytes->ReadAt(file.starts[position], buffer_).ok()) {
    found_damage_ = true;
    return std::nullopt;
  }
  return buffer_ == bytes ? std::optional(file.extents[position]) : std::nullopt;
}

absl::StatusOr<std::vector<Extent>> MatchPieces(const SharedBytes& file, ExtentIndex& index) {
  std::vector<Extent> pieces;
  std::string bytes;
  for (uint64_t offset = 0; const uint64_t size : CutIntoPieces(file)) {
    const Extent* const known = ExtentAt(*file, offset, size);
    if (known != nullptr && index.Has(*known)) {
      pieces.push_back(*known);
    } else {
      bytes.resize(size);
      ABSL_RETURN_IF_ERROR(file->ReadAt(offset, bytes));
      const uint64_t checksum = known != nullptr ? known->checksum : ChecksumOf(bytes);
      pieces.push_back(
          index.Find(bytes, checksum, pieces.size()).value_or(Extent{"", offset, size, checksum}));
    }
    offset += size;
  }
  return pieces;
}

bool IsWorthComposing(std::span<const Extent> pieces) {
  uint64_t total = 0;
  uint64_t shared = 0;
  for (const Extent& piece : pieces) {
    total += piece.size;
    if (!piece.blob.empty()) shared += piece.size;
  }
  return total >= kSmallestSharedFile && shared >= total / 10;
}

absl::Status CopyNewPieces(const ByteSource& file, std::span<Extent> pieces, StagedBlob& blob) {
  std::string bytes;
  for (Extent& piece : pieces) {
    if (!piece.blob.empty()) continue;
    bytes.resize(piece.size);
    ABSL_RETURN_IF_ERROR(file.ReadAt(std::exchange(piece.offset, blob.size()), bytes));
    ABSL_RETURN_IF_ERROR(blob.Append(bytes));
  }
  for (Extent& piece : pieces) {
    if (piece.blob.empty()) piece.blob = blob.Finish().sha256;
  }
  return absl::OkStatus();
}

}  // namespace torchd
