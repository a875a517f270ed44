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
#include "absl/time/time.h"

#include "core/base/status.h"
#include "core/format/byte_source.h"

namespace torchd {

// The connections and credentials that all buckets share, configured by the AWS_ environment
// variables. Initialised at the first request.
class S3;
std::shared_ptr<S3> MakeS3();

// For shutdown: disables retries, and ends transfers at their next part.
void StopRetrying(S3& s3);

struct BucketAddress {
  // Parses s3://BUCKET or s3://BUCKET/PATH.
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

// Thread-safe, and cheap to copy. Calls block, and retry transient errors with back-off. A missing
// object is NOT_FOUND. Any other failure is UNAVAILABLE, since it is not the client's fault.
class Bucket {
 public:
  struct Content {
    std::string bytes;
    std::string etag;
  };

  // Keys are relative to the address's path, which is treated as a folder.
  Bucket(std::shared_ptr<S3> s3, BucketAddress address);

  Bucket WithoutRetries() const;
  std::string UrlOf(std::string_view key) const;

  absl::StatusOr<std::vector<Object>> List(std::string_view prefix) const;

  // Nullopt if the object still has `etag`.
  absl::StatusOr<std::optional<Content>> GetUnless(std::string_view key,
                                                   const std::string& etag) const;
  absl::StatusOr<Content> Get(std::string_view key) const;

  absl::Status Put(std::string_view key, std::string_view bytes) const;

  // Writes only if the object has `etag` or, if `etag` is empty, does not exist. Returns the new
  // ETag. Never retries. ABORTED if the condition failed; UNKNOWN if the outcome is unknown.
  absl::StatusOr<std::string> PutIf(std::string_view key, std::string_view bytes,
                                    const std::string& etag) const;

  absl::Status Remove(std::string_view key) const;

  // Upload and Download transfer several parts at once.

  absl::Status Upload(std::string_view key, const ByteSource& bytes) const;

  // Passes the object to `consume`, in order. ABORTED if `object.etag` is set and stops matching.
  absl::Status Download(const Object& object,
                        absl::FunctionRef<absl::Status(std::string_view)> consume) const;

  // The start time of the latest unfinished upload to each key, for up to a thousand uploads.
  absl::StatusOr<std::map<std::string, absl::Time>> UploadsUnderWay(std::string_view prefix) const;

  // Aborts the unfinished uploads for whose keys `chosen` returns true.
  absl::Status AbortUploads(std::string_view prefix,
                            absl::FunctionRef<bool(std::string_view key)> chosen) const;

 private:
  template <typename Request>
  Request RequestFor(std::string_view key) const;

  // Calls `send` until it succeeds or may not be retried. `action` and `key` are for the error.
  // `send` is a method of the client, with its request, or a function that takes the client.
  template <typename Send, typename... Request>
  auto Retried(std::string_view action, std::string_view key, const Send& send,
               const Request&... request) const;

  absl::Status UploadParts(std::string_view key, const ByteSource& bytes,
                           const std::string& upload_id) const;

  std::shared_ptr<S3> s3_;
  std::string name_;
  std::string prefix_;  // empty, or with a '/' at the end
  bool retries_ = true;
};

// Sleeps before the next retry. Returns false, without sleeping, if it is time to give up.
bool BackOff(int failures, absl::Time first_try);

}  // namespace torchd
