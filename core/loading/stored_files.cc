#include "core/loading/stored_files.h"

#include <algorithm>
#include <map>

#include "core/base/text.h"
#include "core/store/extents.h"
#include "core/store/moves.h"

namespace torchd {
namespace {

// Extents are forgotten once there are more of them than this, except those of the latest files.
constexpr size_t kMaxKnownExtents = 16'384;
constexpr size_t kFilesAlwaysKnown = 4;
constexpr size_t kMaxKnownDigests = 256;

absl::Status Damaged(const StoredFile& file) {
  return DataLoss("the stored copy of ", Quote(file.name), " is damaged");
}

Extent WholeBlobOf(const StoredFile& file) { return {.blob = file.sha256, .size = file.size}; }

}  // namespace

absl::StatusOr<std::vector<SharedBytes>> StoredFiles::OpenRanges(std::span<const Extent> ranges,
                                                                 const StagedBlobs& staged) const {
  std::map<std::string, SharedBytes> new_blobs;
  for (const std::shared_ptr<StagedBlob>& blob : staged) {
    const std::string& name = blob->Finish().sha256;
    if (std::ranges::count(ranges, name, &Extent::blob) == 0) continue;
    ABSL_ASSIGN_OR_RETURN(new_blobs[name], blob->Open());
  }
  const auto open = [&](const Moves& moves) -> absl::StatusOr<std::vector<SharedBytes>> {
    std::map<std::string, SharedBytes> blobs = new_blobs;
    std::vector<SharedBytes> opened;
    for (const Extent& range : ranges) {
      const Moves none;
      std::vector<SharedBytes> parts;
      for (const Move& part : Locate(new_blobs.contains(range.blob) ? none : moves, range.blob,
                                     range.offset, range.size)) {
        SharedBytes& blob = blobs[part.to];
        if (blob == nullptr) {
          ABSL_ASSIGN_OR_RETURN(blob, store_.OpenBlob(model_, part.to));
        }
        parts.push_back(Slice(blob, part.at, part.size));
      }
      opened.push_back(parts.size() == 1 ? parts[0] : Concatenate(std::move(parts)));
    }
    return opened;
  };
  ABSL_ASSIGN_OR_RETURN(const auto manifest, store_.KnownManifest(model_));
  absl::StatusOr<std::vector<SharedBytes>> opened = open(manifest->moves);
  if (opened.ok()) return opened;
  // A compaction may have come in between.
  const auto newer = store_.KnownManifest(model_).value_or(manifest);
  return newer->moves != manifest->moves ? open(newer->moves) : opened;
}

std::optional<std::vector<Extent>> StoredFiles::KnownExtents(const StoredFile& file) const {
  if (!file.extents.empty()) return file.extents;
  const absl::MutexLock lock(mutex_);
  auto known = extents_of_whole_files_.extract(file.sha256);
  if (known.empty()) return std::nullopt;
  std::vector<Extent> extents = extents_of_whole_files_.insert(std::move(known)).position->second;
  for (Extent& extent : extents) extent.blob = file.sha256;
  return extents;
}

void StoredFiles::NoteExtents(const std::string& blob, std::vector<Extent> extents) const {
  if (extents.size() < 2) return;
  const absl::MutexLock lock(mutex_);
  extents_of_whole_files_[blob] = std::move(extents);
  size_t count = 0;
  for (const auto& [name, known] : extents_of_whole_files_) count += known.size();
  for (; count > kMaxKnownExtents && extents_of_whole_files_.size() > kFilesAlwaysKnown;
       extents_of_whole_files_.pop_front())
    count -= extents_of_whole_files_.front().second.size();
}

absl::StatusOr<std::vector<Extent>> StoredFiles::ExtentsOf(const StoredFile& file,
                                                           const StagedBlobs& staged) const {
  if (std::optional<std::vector<Extent>> known = KnownExtents(file)) return *std::move(known);
  ABSL_ASSIGN_OR_RETURN(const auto whole, OpenRanges(std::array{WholeBlobOf(file)}, staged));
  absl::StatusOr<Survey> survey = SurveyOf(whole[0]);
  // UNKNOWN is EIO, as from a bad sector.
  if (absl::IsUnknown(survey.status()) || absl::IsDataLoss(survey.status()))
    return DataLoss(Damaged(file).message(), ": ", survey.status().message());
  ABSL_RETURN_IF_ERROR(survey.status());
  if (survey->sha256 != file.sha256)
    return DataLoss(Damaged(file).message(), ": its SHA-256 is no longer ", file.sha256);
  NoteExtents(file.sha256, survey->extents);
  for (Extent& extent : survey->extents) extent.blob = file.sha256;
  return std::move(survey->extents);
}

absl::StatusOr<SharedBytes> StoredFiles::Open(const StoredFile& file,
                                              const StagedBlobs& staged) const {
  ABSL_ASSIGN_OR_RETURN(std::vector<Extent> extents, ExtentsOf(file, staged));
  ABSL_ASSIGN_OR_RETURN(std::vector<SharedBytes> parts, OpenRanges(extents, staged));
  return JoinExtents(std::move(extents), std::move(parts), Damaged(file));
}

absl::StatusOr<SharedBytes> StoredFiles::OpenToCopy(const StoredFile& file) const {
  if (KnownExtents(file)) return Open(file);
  ABSL_ASSIGN_OR_RETURN(const auto whole, OpenRanges(std::array{WholeBlobOf(file)}, {}));
  return whole[0];
}

void StoredFiles::Offer(const StoredFile& file, const StagedBlobs& staged, bool may_read,
                        ExtentIndex& index) const {
  if (file.size < kSmallestSharedFile || (!may_read && !KnownExtents(file))) return;
  // A damaged file simply shares nothing.
  if (absl::StatusOr<std::vector<Extent>> extents = ExtentsOf(file, staged); extents.ok())
    index.Add(*std::move(extents), [this, file, staged] { return Open(file, staged); });
}

absl::StatusOr<StoredFile> StoredFiles::Add(const ModelFile& file, ExtentIndex& index,
                                            StagedBlobs& staged) const {
  StoredFile stored{Printable(file.name), file.sha256, file.bytes->size()};
  ABSL_ASSIGN_OR_RETURN(std::vector<Extent> pieces, MatchPieces(file.bytes, index));
  // Storing the whole file mends a damaged blob that had the same bytes.
  if (IsWorthComposing(pieces) && !index.found_damage()) {
    if (std::ranges::count(pieces, "", &Extent::blob) > 0) {
      ABSL_ASSIGN_OR_RETURN(std::shared_ptr<StagedBlob> blob, store_.Stage(stored.name));
      ABSL_RETURN_IF_ERROR(CopyNewPieces(*file.bytes, pieces, *blob));
      staged.push_back(std::move(blob));
    }
    stored.extents = std::move(pieces);
    return stored;
  }

  std::shared_ptr<StagedBlob> blob = file.staged;
  if (blob == nullptr) {
    ABSL_ASSIGN_OR_RETURN(blob, store_.Stage(stored.name));
    ABSL_RETURN_IF_ERROR(
        ForEachChunk(*file.bytes, [&](std::string_view chunk) { return blob->Append(chunk); }));
  }
  stored.sha256 = blob->Finish().sha256;
  if (!file.sha256.empty() && stored.sha256 != file.sha256)
    return Unavailable(Quote(file.name), " changed while it was being read");
  for (uint64_t offset = 0; Extent& piece : pieces) {
    piece = {"", offset, piece.size, piece.checksum};
    offset += piece.size;
  }
  NoteExtents(stored.sha256, std::move(pieces));
  if (std::ranges::count(staged, blob) == 0) staged.push_back(std::move(blob));
  return stored;
}

std::optional<std::string> StoredFiles::KnownSha256(const StoredFile& file) const {
  const std::string id = file.id();
  const absl::MutexLock lock(mutex_);
  const auto known = sha256_by_id_.find(id);
  return known != sha256_by_id_.end() ? std::optional(known->second) : std::nullopt;
}

absl::StatusOr<std::string> StoredFiles::WorkOutSha256(const StoredFile& file) const {
  const absl::MutexLock one_at_a_time(hashing_);
  if (std::optional<std::string> known = KnownSha256(file)) return *std::move(known);
  ABSL_ASSIGN_OR_RETURN(const SharedBytes bytes, Open(file));
  ABSL_ASSIGN_OR_RETURN(const std::string sha256, Sha256Of(*bytes));
  const std::string id = file.id();
  const absl::MutexLock lock(mutex_);
  if (sha256_by_id_.size() == kMaxKnownDigests) sha256_by_id_.pop_front();
  return sha256_by_id_[id] = sha256;
}

}  // namespace torchd
