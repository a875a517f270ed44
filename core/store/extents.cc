#include "core/store/extents.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "absl/synchronization/mutex.h"

#include "core/checkpoint/open.h"
#include "core/checkpoint/zip_archive.h"
#include "core/format/checksum.h"
#include "core/format/sha256.h"

namespace torchd {
namespace {

// Changing this would only stop new files from sharing with stored ones.
constexpr uint64_t kExtentSize = uint64_t{1} << 20U;

std::vector<ByteSource::Origin> OriginsOf(const ByteSource& source, uint64_t offset,
                                          uint64_t size) {
  std::vector<ByteSource::Origin> origins;
  source.Trace(offset, size, origins);
  return origins;
}

// Hides where a source's bytes come from, so that traces end here.
class Opaque final : public ByteSource {
 public:
  explicit Opaque(SharedBytes bytes) : bytes_(std::move(bytes)) {}
  uint64_t size() const override { return bytes_->size(); }
  absl::Status ReadAt(uint64_t offset, std::span<char> out) const override {
    return bytes_->ReadAt(offset, out);
  }

 private:
  const SharedBytes bytes_;
};

// Every tensor of a zip archive is a member, even in a module's file.
std::vector<SharedBytes> TensorsIn(const SharedBytes& file) {
  if (std::string start(2, ' '); file->ReadAt(0, start).ok() && start == "PK") {
    if (const auto archive = ZipArchive::Open(file); archive.ok())
      return (*archive)->UncompressedMembers();
  }
  const NamedBytes named{"", file};
  Contents contents = OpenCheckpoint({&named, 1}).value_or(Contents());
  std::vector<SharedBytes> tensors;
  tensors.reserve(contents.tensors.size());
  for (StoredTensor& tensor : contents.tensors) tensors.push_back(std::move(tensor.data));
  return tensors;
}

// The extent that was last read in part, so that small reads do not each check a whole extent.
struct LastExtent {
  absl::Mutex mutex;
  const void* owner ABSL_GUARDED_BY(mutex) = nullptr;
  std::string bytes ABSL_GUARDED_BY(mutex);
};

struct FileChecks {
  absl::Status mismatch;
  LastExtent last;
};

class ExtentSource final : public ByteSource {
 public:
  ExtentSource(Extent extent, SharedBytes bytes, std::shared_ptr<FileChecks> checks)
      : extent_(std::move(extent)), bytes_(std::move(bytes)), checks_(std::move(checks)) {}

  const Extent& extent() const { return extent_; }
  uint64_t size() const override { return extent_.size; }

  absl::Status ReadAt(uint64_t offset, std::span<char> out) const override {
    ABSL_RETURN_IF_ERROR(CheckRange(*this, offset, out.size()));
    if (out.size() == size()) return ReadChecked(out);
    LastExtent& last = checks_->last;
    const absl::MutexLock lock(last.mutex);
    if (std::exchange(last.owner, nullptr) != this) {
      last.bytes.resize(size());
      ABSL_RETURN_IF_ERROR(ReadChecked(last.bytes));
    }
    last.owner = this;
    last.bytes.copy(out.data(), out.size(), offset);
    return absl::OkStatus();
  }

 private:
  absl::Status ReadChecked(std::span<char> out) const {
    const absl::Status read = bytes_->ReadAt(0, out);
    // UNKNOWN is EIO, as from a bad sector. The other two mean that the bytes end early.
    if (absl::IsUnknown(read) || absl::IsDataLoss(read) || absl::IsOutOfRange(read))
      return Reword(checks_->mismatch,
                    absl::StrCat(checks_->mismatch.message(), ": ", read.message()));
    ABSL_RETURN_IF_ERROR(read);
    return ChecksumOf({out.data(), out.size()}) == extent_.checksum ? absl::OkStatus()
                                                                    : checks_->mismatch;
  }

  const Extent extent_;
  const SharedBytes bytes_;
  const std::shared_ptr<FileChecks> checks_;
};

const Extent* ExtentOf(const ByteSource::Origin& origin) {
  const auto* source = dynamic_cast<const ExtentSource*>(origin.source);
  return source != nullptr ? &source->extent() : nullptr;
}

}  // namespace

std::vector<uint64_t> PiecesOf(uint64_t size) {
  std::vector<uint64_t> sizes(size / kExtentSize, kExtentSize);
  if (size % kExtentSize != 0) sizes.push_back(size % kExtentSize);
  return sizes;
}

std::vector<uint64_t> CutIntoPieces(const SharedBytes& file) {
  std::vector<uint64_t> cuts = {0, file->size()};
  if (file->size() >= kSmallestSharedFile) {
    const SharedBytes opaque = std::make_shared<Opaque>(file);
    for (const SharedBytes& tensor : TensorsIn(opaque)) {
      for (const auto& [source, offset, size] : OriginsOf(*tensor, 0, tensor->size())) {
        if (source == opaque.get()) cuts.insert(cuts.end(), {offset, offset + size});
      }
    }
  }
  std::ranges::sort(cuts);
  std::vector<uint64_t> sizes;
  for (size_t i = 1; i < cuts.size(); ++i)
    std::ranges::copy(PiecesOf(cuts[i] - cuts[i - 1]), std::back_inserter(sizes));
  return sizes;
}

absl::StatusOr<Survey> SurveyOf(const SharedBytes& file) {
  Survey survey;
  Sha256 hash;
  std::string bytes;
  for (uint64_t offset = 0; const uint64_t size : CutIntoPieces(file)) {
    bytes.resize(size);
    ABSL_RETURN_IF_ERROR(file->ReadAt(offset, bytes));
    hash.Update(bytes);
    survey.extents.push_back({.offset = offset, .size = size, .checksum = ChecksumOf(bytes)});
    offset += size;
  }
  survey.sha256 = hash.Finish();
  return survey;
}

SharedBytes JoinExtents(std::vector<Extent> extents, std::vector<SharedBytes> parts,
                        absl::Status mismatch) {
  const auto checks = std::make_shared<FileChecks>();
  checks->mismatch = std::move(mismatch);
  for (size_t i = 0; i < parts.size(); ++i)
    parts[i] = std::make_shared<ExtentSource>(std::move(extents[i]), std::move(parts[i]), checks);
  return Concatenate(std::move(parts));
}

SharedBytes CheckedAgainst(std::vector<Extent> extents, const SharedBytes& file,
                           absl::Status mismatch) {
  std::vector<SharedBytes> parts;
  parts.reserve(extents.size());
  for (const Extent& extent : extents) parts.push_back(Slice(file, extent.offset, extent.size));
  return JoinExtents(std::move(extents), std::move(parts), std::move(mismatch));
}

const Extent* ExtentAt(const ByteSource& source, uint64_t offset, uint64_t size) {
  const std::vector<ByteSource::Origin> origins = OriginsOf(source, offset, size);
  const Extent* extent = origins.size() == 1 ? ExtentOf(origins[0]) : nullptr;
  return extent != nullptr && extent->size == size ? extent : nullptr;
}

std::string PlaceOf(const ByteSource& source) {
  std::string place;
  std::string_view blob;
  uint64_t end = 0;
  for (const ByteSource::Origin& origin : OriginsOf(source, 0, source.size())) {
    const Extent* extent = ExtentOf(origin);
    if (extent == nullptr || extent->blob.empty()) return "";
    const uint64_t start = extent->offset + origin.offset;
    if (extent->blob != blob || start != end)
      absl::StrAppend(&place, end, " ", extent->blob, ":", start, "-");
    blob = extent->blob;
    end = start + origin.size;
  }
  return absl::StrCat(place, end);
}

}  // namespace torchd
