#include "server/bucket/bucket.h"

#include <iterator>
#include <utility>

#include "absl/random/random.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "aws/s3/model/DeleteObjectRequest.h"
#include "aws/s3/model/GetObjectRequest.h"
#include "aws/s3/model/ListObjectsV2Request.h"
#include "aws/s3/model/PutObjectRequest.h"

#include "server/bucket/s3.h"

namespace torchd {
namespace {

namespace s3 = Aws::S3::Model;
using Aws::S3::S3Client;

constexpr int kMostFailures = 5;
constexpr absl::Duration kFirstBackOff = absl::Milliseconds(100);
constexpr absl::Duration kTimeToRetry = absl::Seconds(15);
constexpr size_t kMaxListed = 200'000;

}  // namespace

bool BackOff(int failures, absl::Time first_try) {
  if (failures >= kMostFailures || (failures > 1 && absl::Now() - first_try > kTimeToRetry))
    return false;
  absl::SleepFor(kFirstBackOff * (1U << static_cast<unsigned>(failures - 1)) *
                 absl::Uniform(absl::BitGen(), 0.5, 1.5));
  return true;
}

absl::StatusOr<BucketAddress> BucketAddress::Parse(std::string_view url) {
  std::string_view rest = url;
  const bool has_scheme = absl::ConsumePrefix(&rest, "s3://");
  const std::pair<std::string, std::string> parts = absl::StrSplit(rest, absl::MaxSplits('/', 1));
  const bool is_name = !parts.first.empty() && std::ranges::all_of(parts.first, [](char c) {
    return absl::ascii_isalnum(c) || c == '-' || c == '.' || c == '_';
  });
  if (has_scheme && is_name && Printable(parts.second) == parts.second)
    return BucketAddress{parts.first, parts.second};
  return InvalidArgument(Quote(url), " is not of the form s3://BUCKET/PREFIX; ",
                         "a server other than Amazon's is named by AWS_ENDPOINT_URL");
}

Bucket::Bucket(std::shared_ptr<S3> s3, BucketAddress address)
    : s3_(std::move(s3)), name_(std::move(address.bucket)) {
  for (const std::string_view folder : absl::StrSplit(address.path, '/', absl::SkipEmpty()))
    absl::StrAppend(&prefix_, folder, "/");
}

Bucket Bucket::WithoutRetries() const {
  Bucket copy = *this;
  copy.retries_ = false;
  return copy;
}

std::string Bucket::UrlOf(std::string_view key) const {
  return absl::StrCat("s3://", name_, "/", prefix_, key);
}

absl::StatusOr<std::vector<Object>> Bucket::List(std::string_view prefix) const {
  auto request = RequestFor<s3::ListObjectsV2Request>(prefix);
  std::vector<Object> objects;
  while (objects.size() < kMaxListed) {
    ABSL_ASSIGN_OR_RETURN(const s3::ListObjectsV2Result page,
                          Retried("list", prefix, &S3Client::ListObjectsV2, request));
    for (const s3::Object& object : page.GetContents()) {
      if (!object.GetKey().starts_with(request.GetPrefix())) continue;
      objects.push_back({object.GetKey().substr(prefix_.size()), object.GetETag(),
                         static_cast<uint64_t>(object.GetSize()),
                         absl::FromUnixMillis(object.GetLastModified().Millis())});
    }
    if (!page.GetIsTruncated()) return objects;
    if (page.GetNextContinuationToken() == request.GetContinuationToken())
      return Unavailable("the bucket's listing does not advance");
    request.SetContinuationToken(page.GetNextContinuationToken());
  }
  return Unavailable(Quote(UrlOf(prefix)), " has more than the limit of ", kMaxListed, " objects");
}

absl::StatusOr<std::optional<Bucket::Content>> Bucket::GetUnless(std::string_view key,
                                                                 const std::string& etag) const {
  auto request = RequestFor<s3::GetObjectRequest>(key);
  if (!etag.empty()) request.SetIfNoneMatch(etag);
  const absl::StatusOr<s3::GetObjectResult> got =
      Retried("read", key, &S3Client::GetObject, request);
  if (absl::IsAlreadyExists(got.status())) return std::nullopt;
  ABSL_RETURN_IF_ERROR(got.status());
  return Content{{std::istreambuf_iterator(got->GetBody()), {}}, got->GetETag()};
}

absl::StatusOr<Bucket::Content> Bucket::Get(std::string_view key) const {
  ABSL_ASSIGN_OR_RETURN(std::optional<Content> content, GetUnless(key, ""));
  return std::move(content).value_or(Content());
}

absl::Status Bucket::Put(std::string_view key, std::string_view bytes) const {
  return Retried("write", key,
                 [&](const S3Client& client) {
                   auto request = RequestFor<s3::PutObjectRequest>(key);
                   SetBody(request, std::string(bytes));
                   return client.PutObject(request);
                 })
      .status();
}

absl::StatusOr<std::string> Bucket::PutIf(std::string_view key, std::string_view bytes,
                                          const std::string& etag) const {
  auto request = RequestFor<s3::PutObjectRequest>(key);
  SetBody(request, std::string(bytes));
  etag.empty() ? request.SetIfNoneMatch("*") : request.SetIfMatch(etag);
  const s3::PutObjectOutcome outcome = s3_->client().PutObject(request);
  if (outcome.IsSuccess()) return outcome.GetResult().GetETag();
  const absl::Status failure =
      Annotate(StatusOf(outcome.GetError()), absl::StrCat("cannot write ", Quote(UrlOf(key))));
  if (absl::IsNotFound(failure) || absl::IsAborted(failure))
    return absl::AbortedError(failure.message());
  return IsTransient(outcome.GetError()) ? absl::UnknownError(failure.message()) : failure;
}

absl::Status Bucket::Remove(std::string_view key) const {
  const auto request = RequestFor<s3::DeleteObjectRequest>(key);
  const absl::Status removed = Retried("remove", key, &S3Client::DeleteObject, request).status();
  return absl::IsNotFound(removed) ? absl::OkStatus() : removed;
}

}  // namespace torchd
