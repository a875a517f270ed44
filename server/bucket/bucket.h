// Objects under one prefix of an S3 bucket.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "core/format/byte_source.h"

namespace torchd {

// The connections and credentials that all buckets share, as the AWS_ variables give them. Nothing
// is set up before the first request.
class S3;
std::shared_ptr<S3> MakeS3();

// From now on nothing is tried twice, and transfers end at their next part.
void StopRetrying(S3& s3);

struct BucketAddress {
  // From s3://BUCKET or s3://BUCKET/PATH.
  static absl::StatusOr<BucketAddress> Parse(std::string_view url);

  std::string bucket;
  std::string path;
};

struct Object {
  std::string key;
  std::string etag;
  uint64_t size = 0;
  absl::Time modified;  // by the bucket's clock
};

// Thread-safe, and cheap to copy. Calls block, and retry with back-off what may pass. A missing
// object is NOT_FOUND. Any other failure is UNAVAILABLE, since it is no fault of torchd's callers.
class Bucket {
 public:
  struct Content {
    std::string bytes;
    std::string etag;
  };

  // Keys are relative to the address's path, which is taken for a folder.
  Bucket(std::shared_ptr<S3> s3, BucketAddress address);

  Bucket WithoutRetries() const;
  std::string UrlOf(std::string_view key) const;

  absl::StatusOr<std::vector<Object>> List(std::string_view prefix) const;

  // Nothing if the object still has that ETag.
  absl::StatusOr<std::optional<Content>> GetUnless(std::string_view key,
                                                   const std::string& etag) const;
  absl::StatusOr<Content> Get(std::string_view key) const;

  absl::Status Put(std::string_view key, std::string_view bytes) const;

  // Writes only if the object has that ETag, or with none, if it is absent. Returns the new one.
  // Tries once: ABORTED if the condition failed, and UNKNOWN if it may or may not have been
  // written.
  absl::StatusOr<std::string> PutIf(std::string_view key, std::string_view bytes,
                                    const std::string& etag) const;

  absl::Status Remove(std::string_view key) const;

  // transfers.cc. These move several parts at once.

  absl::Status Upload(std::string_view key, const ByteSource& bytes) const;

  // Hands over the object in order. If it has an ETag and is replaced meanwhile, that is ABORTED.
  absl::Status Download(const Object& object,
                        absl::FunctionRef<absl::Status(std::string_view)> consume) const;

  // When the latest unfinished upload to each key began, for up to a thousand of them.
  absl::StatusOr<std::map<std::string, absl::Time>> UploadsUnderWay(std::string_view prefix) const;

  // Drops the parts of the unfinished uploads whose keys are chosen.
  absl::Status AbortUploads(std::string_view prefix,
                            absl::FunctionRef<bool(std::string_view key)> chosen) const;

 private:
  template <typename Request>
  Request RequestFor(std::string_view key) const;

  // What `send` gives once it succeeds, or the failure to `action` the key.
  template <typename Send>
  auto Retried(std::string_view action, std::string_view key, const Send& send) const;

  absl::Status UploadParts(std::string_view key, const ByteSource& bytes,
                           const std::string& upload_id) const;

  std::shared_ptr<S3> s3_;
  std::string name_;
  std::string prefix_;  // empty, or with a '/' at the end
  bool retries_ = true;
};

// Sleeps before the try that follows this many failures. False, at once, if there is to be none.
bool BackOff(int failures, absl::Time first_try);

}  // namespace torchd
