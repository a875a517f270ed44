// The zip archives that PyTorch writes. LibTorch's own reader inflates "version" before its size
// can be checked, and leaks the directory of an archive that it refuses.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"

#include "core/base/status.h"
#include "core/format/derived_source.h"
#include "core/format/expansion.h"

struct zip;

namespace torchd {

class ZipArchive : public std::enable_shared_from_this<ZipArchive> {
 public:
  static absl::StatusOr<std::shared_ptr<ZipArchive>> Open(SharedBytes file);

  // The total size of all members. Refuses an archive that exceeds MaxExpansionOf.
  absl::StatusOr<uint64_t> UnpackedSize() ABSL_LOCKS_EXCLUDED(mutex_);

  // `name` is relative to the archive's top folder. An uncompressed member is read in place.
  absl::StatusOr<SharedBytes> Member(const std::string& name) ABSL_LOCKS_EXCLUDED(mutex_);

  // The names that Member takes.
  std::vector<std::string> MemberNames() ABSL_LOCKS_EXCLUDED(mutex_);

  // The members that are not compressed or empty, each read in place.
  std::vector<SharedBytes> UncompressedMembers() ABSL_LOCKS_EXCLUDED(mutex_);

  // Reads every member, and refuses one that fails its CRC-32. PyTorch's own readers do not check.
  absl::Status CheckMembers() ABSL_LOCKS_EXCLUDED(mutex_);

  ~ZipArchive();

 private:
  class Cursor;

  explicit ZipArchive(SharedBytes file);

  absl::StatusOr<SharedBytes> InPlace(uint64_t index) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<std::string> Inflate(uint64_t index, uint64_t size) ABSL_LOCKS_EXCLUDED(mutex_);

  const SharedBytes file_;
  absl::Mutex mutex_;
  const std::unique_ptr<Cursor> cursor_ ABSL_PT_GUARDED_BY(mutex_);
  zip* zip_ ABSL_GUARDED_BY(mutex_) = nullptr;
  Expansion expansion_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace torchd
