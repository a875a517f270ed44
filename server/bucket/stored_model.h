// One model's objects in a bucket: its envelope, and the files that the envelope names.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"

#include "core/base/status.h"
#include "core/store/store.h"
#include "server/bucket/blob_cache.h"
#include "server/bucket/bucket.h"
#include "server/bucket/envelope.h"

namespace torchd {

inline constexpr std::string_view kEnvelopeFolder = "manifests/";
inline constexpr std::string_view kEnvelopeSuffix = ".json";

// Thread-safe. Store says what Apply and Sweep promise.
class StoredModel {
 public:
  struct Snapshot : Envelope {
    std::string etag;  // empty if the model was never committed
  };

  StoredModel(Bucket bucket, std::string_view name);

  // Refresh reads the envelope from the bucket. last() is the envelope as last read or written.
  absl::StatusOr<std::shared_ptr<const Snapshot>> Refresh();
  std::shared_ptr<const Snapshot> last() const;

  // Returns the cached copy of a file, or downloads and verifies it. If a download is needed and
  // `may_download` is an error, returns that error.
  absl::StatusOr<SharedBytes> Open(const std::string& digest, const absl::Status& may_download);

  // The same for a version's record, which is parsed only once.
  absl::StatusOr<VersionRecord> ReadRecord(int64_t number, const absl::Status& may_download);

  absl::Status Apply(const Commit& commit);
  absl::Status Sweep();

 private:
  using Copies = std::map<std::string, SharedBytes>;  // by digest

  std::string KeyOf(const std::string& digest, int64_t generation) const;
  absl::StatusOr<SharedBytes> Download(const std::string& digest);
  absl::StatusOr<SharedBytes> Rebuild(const std::string& digest);
  SharedBytes TakeCompacted(const std::string& digest);
  absl::Status CheckNoHistory() const;
  absl::Status UploadFiles(const Copies& new_files, Snapshot& next) const;
  absl::Status SwapEnvelope(const Snapshot& base, Snapshot next);
  void Remember(Snapshot snapshot) ABSL_EXCLUSIVE_LOCKS_REQUIRED(envelope_mutex_);

  const Bucket bucket_;
  const std::string envelope_key_;
  const std::string files_prefix_;
  BlobCache cache_;
  absl::Mutex envelope_mutex_;  // held during each envelope request, so `last_` only advances
  mutable absl::Mutex last_mutex_;
  std::shared_ptr<const Snapshot> last_ ABSL_GUARDED_BY(last_mutex_) = std::make_shared<Snapshot>();
  absl::flat_hash_map<std::string, VersionRecord> records_
      ABSL_GUARDED_BY(last_mutex_);  // by digest
  // Wanted blobs that can be rebuilt from local copies; see CompactedBlobsAtHand.
  std::map<std::string, SharedBytes> compacted_ ABSL_GUARDED_BY(last_mutex_);
};

}  // namespace torchd
