// Bucket's calls for files of any size.
#include <algorithm>
#include <deque>
#include <future>
#include <utility>

#include "aws/s3/model/AbortMultipartUploadRequest.h"
#include "aws/s3/model/CompleteMultipartUploadRequest.h"
#include "aws/s3/model/CreateMultipartUploadRequest.h"
#include "aws/s3/model/GetObjectRequest.h"
#include "aws/s3/model/ListMultipartUploadsRequest.h"
#include "aws/s3/model/UploadPartRequest.h"

#include "core/base/status.h"
#include "core/tensor/pacer.h"
#include "server/bucket/s3.h"

namespace torchd {
namespace {

namespace s3 = Aws::S3::Model;
using Aws::S3::S3Client;

constexpr uint64_t kPartSize = uint64_t{8} << 20U;
constexpr uint64_t kMaxParts = 10'000;  // S3's limit
constexpr size_t kPartsAtOnce = 4;

struct Part {
  int number = 0;  // from 1
  uint64_t offset = 0;
  uint64_t size = 0;
};

// Runs `move` on several parts at once, and `take` on their results in order.
absl::Status ForEachPart(const S3& s3, uint64_t size,
                         absl::FunctionRef<absl::StatusOr<std::string>(const Part&)> move,
                         absl::FunctionRef<absl::Status(std::string_view)> take) {
  const uint64_t part_size = std::max(kPartSize, (size / kMaxParts) + 1);
  const auto move_on_new_thread = [move](const Part& part) {
    const Paced paced;
    return move(part);
  };
  std::deque<std::future<absl::StatusOr<std::string>>> moving;
  for (Part next{.number = 1}; next.offset < size || !moving.empty(); moving.pop_front()) {
    if (s3.is_stopping) return Unavailable("torchd is stopping");
    for (; next.offset < size && moving.size() < kPartsAtOnce; ++next.number) {
      next.size = std::min(part_size, size - next.offset);
      moving.push_back(size > part_size ? std::async(std::launch::async, move_on_new_thread, next)
                                        : std::async(std::launch::deferred, move, next));
      next.offset += next.size;
    }
    ABSL_ASSIGN_OR_RETURN(const std::string result, moving.front().get());
    ABSL_RETURN_IF_ERROR(take(result));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Bucket::Upload(std::string_view key, const ByteSource& bytes) const {
  if (bytes.size() <= kPartSize) {
    ABSL_ASSIGN_OR_RETURN(const std::string whole, ReadAll(bytes));
    return Put(key, whole);
  }
  ABSL_ASSIGN_OR_RETURN(const s3::CreateMultipartUploadResult created,
                        Retried("write", key, &S3Client::CreateMultipartUpload,
                                RequestFor<s3::CreateMultipartUploadRequest>(key)));
  absl::Status uploaded = UploadParts(key, bytes, created.GetUploadId());
  if (!uploaded.ok()) {
    s3_->client().AbortMultipartUpload(
        RequestFor<s3::AbortMultipartUploadRequest>(key).WithUploadId(created.GetUploadId()));
  }
  return uploaded;
}

absl::Status Bucket::UploadParts(std::string_view key, const ByteSource& bytes,
                                 const std::string& upload_id) const {
  const auto send = [&](const Part& part) -> absl::StatusOr<std::string> {
    std::string data(part.size, '\0');
    ABSL_RETURN_IF_ERROR(bytes.ReadAt(part.offset, data));
    ABSL_ASSIGN_OR_RETURN(const s3::UploadPartResult sent,
                          Retried("write", key, [&](const S3Client& client) {
                            auto request = RequestFor<s3::UploadPartRequest>(key);
                            request.WithUploadId(upload_id).SetPartNumber(part.number);
                            SetBody(request, data);
                            return client.UploadPart(request);
                          }));
    return sent.GetETag();
  };
  s3::CompletedMultipartUpload parts;
  ABSL_RETURN_IF_ERROR(ForEachPart(*s3_, bytes.size(), send, [&](std::string_view etag) {
    const int number = static_cast<int>(parts.GetParts().size()) + 1;
    parts.AddParts(s3::CompletedPart().WithPartNumber(number).WithETag(std::string(etag)));
    return absl::OkStatus();
  }));
  auto request = RequestFor<s3::CompleteMultipartUploadRequest>(key);
  request.WithUploadId(upload_id).SetMultipartUpload(std::move(parts));
  return Retried("write", key, &S3Client::CompleteMultipartUpload, request).status();
}

absl::Status Bucket::Download(const Object& object,
                              absl::FunctionRef<absl::Status(std::string_view)> consume) const {
  const auto fetch = [&](const Part& part) -> absl::StatusOr<std::string> {
    auto request = RequestFor<s3::GetObjectRequest>(object.key);
    if (part.size < object.size)
      request.SetRange(absl::StrCat("bytes=", part.offset, "-", part.offset + part.size - 1));
    if (!object.etag.empty()) request.SetIfMatch(object.etag);
    const absl::StatusOr<s3::GetObjectResult> got =
        Retried("read", object.key, &S3Client::GetObject, request);
    std::string data(part.size, '\0');
    if (!absl::IsOutOfRange(got.status())) {
      ABSL_RETURN_IF_ERROR(got.status());
      if (got->GetBody().read(data.data(), std::ssize(data)) && got->GetBody().peek() == EOF)
        return data;
    }
    return DataLoss(Quote(UrlOf(object.key)), " is damaged: it should have ", object.size,
                    " bytes");
  };
  return ForEachPart(*s3_, object.size, fetch, consume);
}

absl::StatusOr<std::map<std::string, absl::Time>> Bucket::UploadsUnderWay(
    std::string_view prefix) const {
  ABSL_ASSIGN_OR_RETURN(const s3::ListMultipartUploadsResult listed,
                        Retried("list the uploads to", prefix, &S3Client::ListMultipartUploads,
                                RequestFor<s3::ListMultipartUploadsRequest>(prefix)));
  std::map<std::string, absl::Time> began;
  for (const s3::MultipartUpload& upload : listed.GetUploads()) {
    if (!upload.GetKey().starts_with(prefix_)) continue;
    absl::Time& latest = began[upload.GetKey().substr(prefix_.size())];
    // Some servers do not say when.
    const int64_t time = upload.InitiatedHasBeenSet() ? upload.GetInitiated().Millis() : INT64_MAX;
    latest = std::max(latest, absl::FromUnixMillis(time));
  }
  return began;
}

absl::Status Bucket::AbortUploads(std::string_view prefix,
                                  absl::FunctionRef<bool(std::string_view key)> chosen) const {
  // Reads only the first page; the next sweep handles the rest.
  ABSL_ASSIGN_OR_RETURN(const s3::ListMultipartUploadsResult listed,
                        Retried("list the uploads to", prefix, &S3Client::ListMultipartUploads,
                                RequestFor<s3::ListMultipartUploadsRequest>(prefix)));
  for (const s3::MultipartUpload& upload : listed.GetUploads()) {
    if (!upload.GetKey().starts_with(absl::StrCat(prefix_, prefix))) continue;
    const std::string key = upload.GetKey().substr(prefix_.size());
    if (!chosen(key)) continue;
    auto request = RequestFor<s3::AbortMultipartUploadRequest>(key);
    request.SetUploadId(upload.GetUploadId());
    const absl::Status aborted =
        Retried("abort the upload to", key, &S3Client::AbortMultipartUpload, request).status();
    if (!absl::IsNotFound(aborted)) {
      ABSL_RETURN_IF_ERROR(aborted);
    }
  }
  return absl::OkStatus();
}

}  // namespace torchd
