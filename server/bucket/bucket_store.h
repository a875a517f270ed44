// The store's back end in an S3 bucket, which any number of daemons can share.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"

#include "core/base/status.h"
#include "core/store/store.h"
#include "server/bucket/bucket.h"
#include "server/bucket/stored_model.h"

namespace torchd {

// ReadManifest always asks the bucket. Records, blobs and events are looked up in the manifest that
// was last read or written, so that what is in use stays readable while the bucket is down.
class BucketStore final : public Store {
 public:
  // Refuses a bucket that does not honour conditional writes.
  static absl::StatusOr<std::unique_ptr<BucketStore>> Open(const Bucket& bucket);

  const Bucket& bucket() const { return bucket_; }

  // The ETag of each model's manifest. Its outcome decides whether the store is reachable.
  absl::StatusOr<std::map<std::string, std::string>> ListManifests();

  StoreKind kind() const override { return StoreKind::kShared; }
  bool is_reachable() const override { return outage().ok(); }
  absl::Status CheckChangeable() override;
  absl::StatusOr<std::vector<std::string>> ListModels() override;
  absl::StatusOr<Manifest> ReadManifest(std::string_view model) override;
  absl::StatusOr<std::shared_ptr<const Manifest>> KnownManifest(std::string_view model) override;
  absl::StatusOr<VersionRecord> ReadRecord(std::string_view model, int64_t number) override;
  std::string RecordTag(std::string_view model, int64_t number) override;
  absl::StatusOr<std::unique_ptr<ByteSource>> OpenBlob(std::string_view model,
                                                       const std::string& blob) override;
  absl::StatusOr<uint64_t> SizeOfBlob(std::string_view model, const std::string& blob) override;
  absl::StatusOr<std::unique_ptr<StagedBlob>> Stage(std::string name) override;
  absl::Status Apply(std::string_view model, const Commit& commit) override;
  absl::Status Settle(std::string_view /*model*/) override { return absl::OkStatus(); }
  absl::Status Sweep(std::string_view model) override;
  absl::StatusOr<std::vector<Event>> ReadEvents(std::string_view model, size_t count) override;

 private:
  explicit BucketStore(Bucket bucket) : bucket_(std::move(bucket)) {}

  absl::Status outage() const;
  std::shared_ptr<StoredModel> Find(std::string_view model);

  const Bucket bucket_;
  mutable absl::Mutex mutex_;
  absl::Status outage_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, std::shared_ptr<StoredModel>, std::less<>> models_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace torchd
