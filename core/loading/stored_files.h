// Reads and adds one model's files, which share their bytes with one another.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/linked_hash_map.h"
#include "absl/synchronization/mutex.h"

#include "core/base/status.h"
#include "core/format/derived_source.h"
#include "core/store/sharing.h"
#include "core/store/store.h"

namespace torchd {

// A file from a model's folder, an upload or a bucket.
struct ModelFile {
  std::string name;
  std::string sha256;  // may be empty
  SharedBytes bytes;   // reads fail if the bytes have changed
  std::optional<absl::Time> modified;
  std::shared_ptr<StagedBlob> staged;  // set if a staged blob is the whole file
};

using StagedBlobs = std::vector<std::shared_ptr<StagedBlob>>;

// Thread-safe. `staged` are blobs that are not in the store yet.
class StoredFiles {
 public:
  StoredFiles(std::string model, Store& store) : model_(std::move(model)), store_(store) {}

  // Every read is checked, and damage is DATA_LOSS. The file stays readable if it is removed.
  absl::StatusOr<SharedBytes> Open(const StoredFile& file, const StagedBlobs& staged = {}) const;
  // For a caller that checks the file's SHA-256 itself. Never reads the whole file first.
  absl::StatusOr<SharedBytes> OpenToCopy(const StoredFile& file) const;

  // Lets new files share the bytes of `file`. Does nothing if that takes a reading of the whole
  // file, unless `may_read`.
  void Offer(const StoredFile& file, const StagedBlobs& staged, bool may_read,
             ExtentIndex& index) const;

  // Stages the bytes of `file` that `index` lacks. If `file` has no SHA-256 and shares most of its
  // bytes, neither has the result.
  absl::StatusOr<StoredFile> Add(const ModelFile& file, ExtentIndex& index,
                                 StagedBlobs& staged) const;

  // For a file whose record lacks its SHA-256. WorkOutSha256 reads the file, the first time.
  std::optional<std::string> KnownSha256(const StoredFile& file) const;
  absl::StatusOr<std::string> WorkOutSha256(const StoredFile& file) const;

 private:
  absl::StatusOr<std::vector<Extent>> ExtentsOf(const StoredFile& file,
                                                const StagedBlobs& staged) const;
  std::optional<std::vector<Extent>> KnownExtents(const StoredFile& file) const;
  void NoteExtents(const std::string& blob, std::vector<Extent> extents) const;
  absl::StatusOr<std::vector<SharedBytes>> OpenRanges(std::span<const Extent> ranges,
                                                      const StagedBlobs& staged) const;

  const std::string model_;
  Store& store_;
  mutable absl::Mutex hashing_ ABSL_ACQUIRED_BEFORE(mutex_);  // so that no file is hashed twice
  mutable absl::Mutex mutex_;
  // Both have the oldest entry first.
  mutable absl::linked_hash_map<std::string, std::vector<Extent>> extents_of_whole_files_
      ABSL_GUARDED_BY(mutex_);
  mutable absl::linked_hash_map<std::string, std::string> sha256_by_id_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace torchd
