#include "server/bucket/stored_model.h"

#include <algorithm>
#include <optional>
#include <set>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

#include "core/base/random_token.h"
#include "core/base/text.h"
#include "core/format/sha256.h"
#include "core/rollout/routing.h"
#include "core/store/scratch_blob.h"
#include "server/bucket/compacted_blobs.h"

namespace torchd {
namespace {

constexpr size_t kKeptCommits = 64;
constexpr size_t kKeptEvents = 256;

// Files up to this size, such as records and configs, stay cached for every version.
constexpr uint64_t kSmallFile = uint64_t{256} << 10U;

// Nullopt for a key that torchd did not write.
std::optional<int64_t> GenerationIn(std::string_view key) {
  const std::string_view name = key.substr(key.rfind('/') + 1);
  const size_t dot = name.find('.');
  int64_t generation = 0;
  if (dot == std::string_view::npos || !IsSha256(name.substr(0, dot)) ||
      !absl::SimpleAtoi(name.substr(dot + 1), &generation))
    return std::nullopt;
  return generation;
}

// A local file with the bytes that `write` appends. `origin` names them in an error.
absl::StatusOr<SharedBytes> CheckedCopy(const std::string& digest, std::string_view origin,
                                        absl::FunctionRef<absl::Status(StagedBlob&)> write) {
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<StagedBlob> copy, StageInScratch(digest));
  ABSL_RETURN_IF_ERROR(write(*copy));
  if (copy->Finish().sha256 != digest)
    return DataLoss(Quote(origin), " is damaged: its SHA-256 has changed");
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<ByteSource> bytes, copy->Open());
  if (bytes->size() > kSmallFile) return bytes;
  ABSL_ASSIGN_OR_RETURN(std::string small, ReadAll(*bytes));  // so that it takes no descriptor
  return StringSource(std::move(small));
}

absl::Status LostRace() { return absl::AbortedError("another member has changed it first"); }

}  // namespace

StoredModel::StoredModel(Bucket bucket, std::string_view name)
    : bucket_(std::move(bucket)),
      envelope_key_(absl::StrCat(kEnvelopeFolder, name, kEnvelopeSuffix)),
      files_prefix_(absl::StrCat("files/", name, "/")) {}

std::string StoredModel::KeyOf(const std::string& digest, int64_t generation) const {
  return absl::StrCat(files_prefix_, digest, ".", generation);
}

std::shared_ptr<const StoredModel::Snapshot> StoredModel::last() const {
  const absl::MutexLock lock(last_mutex_);
  return last_;
}

absl::StatusOr<VersionRecord> StoredModel::ReadRecord(int64_t number,
                                                      const absl::Status& may_download) {
  const std::shared_ptr<const Snapshot> known = last();
  if (!known->versions.contains(number)) return NotFound("version ", number, " has been removed");
  const std::string& digest = known->versions.at(number).record;
  if (const absl::MutexLock lock(last_mutex_); records_.contains(digest))
    return records_.at(digest);
  ABSL_ASSIGN_OR_RETURN(const SharedBytes bytes, Open(digest, may_download));
  ABSL_ASSIGN_OR_RETURN(const std::string text, ReadAll(*bytes));
  ABSL_ASSIGN_OR_RETURN(VersionRecord record, ParseVersionRecord(text));
  const absl::MutexLock lock(last_mutex_);
  return records_[digest] = std::move(record);
}

void StoredModel::Remember(Snapshot snapshot) {
  std::set<std::string> wanted;
  for (const int64_t number : RoutedVersions(snapshot.manifest))
    wanted.merge(snapshot.NeededBy(number));
  for (const auto& [digest, file] : snapshot.files) {
    if (file.size <= kSmallFile) wanted.insert(digest);
  }
  for (const auto& [number, contents] : snapshot.versions) wanted.insert(contents.record);
  std::map<std::string, SharedBytes> at_hand = CompactedBlobsAtHand(*last(), snapshot, cache_);
  cache_.Want(wanted);
  auto shared = std::make_shared<const Snapshot>(std::move(snapshot));
  const absl::MutexLock lock(last_mutex_);
  last_.swap(shared);
  at_hand.merge(compacted_);
  compacted_.clear();
  for (const auto& [digest, bytes] : at_hand) {
    if (wanted.contains(digest)) compacted_[digest] = bytes;
  }
  absl::erase_if(records_, [&](const auto& record) { return !wanted.contains(record.first); });
}

absl::StatusOr<std::shared_ptr<const StoredModel::Snapshot>> StoredModel::Refresh() {
  const absl::MutexLock lock(envelope_mutex_);
  std::shared_ptr<const Snapshot> known = last();
  const auto read = bucket_.GetUnless(envelope_key_, known->etag);
  const std::string url = Quote(bucket_.UrlOf(envelope_key_));
  if (absl::IsNotFound(read.status())) {
    if (known->etag.empty()) return known;
    return DataLoss(url, " is missing; restore it");
  }
  ABSL_RETURN_IF_ERROR(read.status());
  const std::optional<Bucket::Content>& content = *read;
  if (!content) return known;
  absl::StatusOr<Envelope> envelope = ParseEnvelope(content->bytes);
  ABSL_RETURN_IF_ERROR(Annotate(envelope.status(), "cannot use " + url));
  Remember({*std::move(envelope), content->etag});
  return last();
}

absl::StatusOr<SharedBytes> StoredModel::Open(const std::string& digest,
                                              const absl::Status& may_download) {
  return cache_.Get(digest, [&]() -> absl::StatusOr<SharedBytes> {
    if (absl::StatusOr<SharedBytes> rebuilt = Rebuild(digest); rebuilt.ok()) return rebuilt;
    ABSL_RETURN_IF_ERROR(may_download);
    absl::StatusOr<SharedBytes> bytes = Download(digest);
    if (!absl::IsNotFound(bytes.status()) && !absl::IsDataLoss(bytes.status())) return bytes;
    // It may have been damaged on the way, or written anew under another key.
    ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<const Snapshot> now, Refresh());
    bytes = Download(digest);
    if (!absl::IsNotFound(bytes.status()) || !now->files.contains(digest)) return bytes;
    return DataLoss(bytes.status().message());
  });
}

absl::StatusOr<SharedBytes> StoredModel::Download(const std::string& digest) {
  const std::shared_ptr<const Snapshot> known = last();
  const auto file = known->files.find(digest);
  if (file == known->files.end()) return NotFound("its files have been removed");
  const Object object{.key = KeyOf(digest, file->second.generation), .size = file->second.size};
  return CheckedCopy(digest, bucket_.UrlOf(object.key), [&](StagedBlob& copy) {
    return bucket_.Download(object, [&](std::string_view part) { return copy.Append(part); });
  });
}

SharedBytes StoredModel::TakeCompacted(const std::string& digest) {
  const absl::MutexLock lock(last_mutex_);
  auto entry = compacted_.extract(digest);
  return entry.empty() ? nullptr : std::move(entry.mapped());
}

// Makes a copy, so that the old blobs' unused bytes can be freed.
absl::StatusOr<SharedBytes> StoredModel::Rebuild(const std::string& digest) {
  const SharedBytes pieces = TakeCompacted(digest);
  if (pieces == nullptr) return NotFound("its bytes are not at hand");
  return CheckedCopy(digest, digest, [&](StagedBlob& copy) {
    return ForEachChunk(*pieces, [&](std::string_view part) { return copy.Append(part); });
  });
}

absl::Status StoredModel::Apply(const Commit& commit) {
  const std::shared_ptr<const Snapshot> base = last();
  if (commit.manifest.generation != base->manifest.generation + 1) return LostRace();
  if (base->etag.empty()) {
    ABSL_RETURN_IF_ERROR(CheckNoHistory());
  }
  Snapshot next = *base;
  next.manifest = commit.manifest;
  next.commits.push_back(RandomToken());
  KeepLast(kKeptCommits, next.commits);
  next.events.insert(next.events.end(), commit.events.begin(), commit.events.end());
  KeepLast(kKeptEvents, next.events);

  Copies new_files;
  for (StagedBlob* blob : commit.blobs) {
    ABSL_ASSIGN_OR_RETURN(new_files[blob->Finish().sha256], blob->Open());
  }
  if (commit.new_version != nullptr) {
    std::string record = ToJson(*commit.new_version);
    Envelope::Contents& contents = next.versions[commit.new_version->number] = {Sha256Of(record)};
    std::ranges::copy(commit.new_version->blobs(), std::back_inserter(contents.files));
    new_files[contents.record] = StringSource(std::move(record));
  }
  std::erase_if(next.versions, [&](const auto& version) {
    return !std::ranges::binary_search(next.manifest.versions, version.first);
  });

  absl::Status applied = UploadFiles(new_files, next);
  // The winner's sweep aborts the losers' uploads.
  if (absl::IsNotFound(applied)) applied = LostRace();
  if (applied.ok()) applied = SwapEnvelope(*base, std::move(next));
  if (absl::IsAborted(applied) && !new_files.empty()) Sweep().IgnoreError();
  if (applied.ok()) {
    for (const auto& [digest, bytes] : new_files) {
      cache_.Add(digest, bytes);
      TakeCompacted(digest);
    }
  }
  return applied;
}

// Starting afresh would reuse the versions' numbers, and sweep their files away.
absl::Status StoredModel::CheckNoHistory() const {
  ABSL_ASSIGN_OR_RETURN(const std::vector<Object> files, bucket_.List(files_prefix_));
  if (std::ranges::all_of(files, [](const Object& file) { return GenerationIn(file.key) <= 1; }))
    return absl::OkStatus();
  const absl::Status envelope = bucket_.Get(envelope_key_).status();
  if (!absl::IsNotFound(envelope)) return envelope.ok() ? LostRace() : envelope;
  return DataLoss(Quote(bucket_.UrlOf(envelope_key_)), " is missing; restore it, or remove ",
                  Quote(bucket_.UrlOf(files_prefix_)));
}

// A file that already exists is uploaded again, which repairs a damaged copy.
absl::Status StoredModel::UploadFiles(const Copies& new_files, Snapshot& next) const {
  const std::set<std::string> needed = next.Needed();
  std::erase_if(next.files, [&](const auto& file) { return !needed.contains(file.first); });
  const int64_t generation = next.manifest.generation;
  for (const std::string& digest : needed) {
    if (const auto copy = new_files.find(digest); copy != new_files.end()) {
      ABSL_RETURN_IF_ERROR(bucket_.Upload(KeyOf(digest, generation), *copy->second));
      next.files[digest] = {generation, copy->second->size()};
    } else if (!next.files.contains(digest)) {
      return Internal("the change lacks the file " + digest);
    }
  }
  return absl::OkStatus();
}

absl::Status StoredModel::SwapEnvelope(const Snapshot& base, Snapshot next) {
  const std::string text = ToJson(next);
  const absl::Time start = absl::Now();
  bool is_in_doubt = false;
  for (int failures = 1;; ++failures) {
    absl::Status failure;
    {
      const absl::MutexLock lock(envelope_mutex_);
      const absl::StatusOr<std::string> etag = bucket_.PutIf(envelope_key_, text, base.etag);
      if (etag.ok()) {
        next.etag = *etag;
        Remember(std::move(next));
        return absl::OkStatus();
      }
      failure = etag.status();
    }
    is_in_doubt |= absl::IsUnknown(failure);
    const auto now = Refresh();
    if (now.ok()) {
      // The write succeeded and only its response was lost. Other members may have committed since.
      if (std::ranges::count((*now)->commits, next.commits.back()) > 0) return absl::OkStatus();
      const int64_t later = (*now)->manifest.generation - next.manifest.generation;
      if ((*now)->etag != base.etag && (!is_in_doubt || std::cmp_less(later, kKeptCommits)))
        return LostRace();
    }
    if (now.ok() && !absl::IsUnavailable(failure) && BackOff(failures, start)) continue;
    if (!is_in_doubt) return Unavailable(failure.message());
    return absl::UnknownError(
        absl::StrCat("the change may or may not be in the bucket: ", failure.message()));
  }
}

absl::Status StoredModel::Sweep() {
  // Sweeping by an outdated envelope is safe, unless the bucket has been restored from a backup.
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<const Snapshot> now, Refresh());
  std::set<std::string> kept;
  for (const auto& [digest, file] : now->files) kept.insert(KeyOf(digest, file.generation));
  const auto is_past = [&](std::string_view key) {
    const std::optional<int64_t> generation = GenerationIn(key);
    return generation && *generation <= now->manifest.generation;
  };
  ABSL_ASSIGN_OR_RETURN(const std::vector<Object> files, bucket_.List(files_prefix_));
  for (const Object& file : files) {
    if (is_past(file.key) && !kept.contains(file.key)) {
      ABSL_RETURN_IF_ERROR(bucket_.Remove(file.key));
    }
  }
  return bucket_.AbortUploads(files_prefix_, is_past);
}

}  // namespace torchd
