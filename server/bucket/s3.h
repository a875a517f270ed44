// Helpers for Bucket's implementation, which is the only code that includes the AWS SDK.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>

#include "absl/base/call_once.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "aws/core/Aws.h"
#include "aws/s3/S3Client.h"

#include "core/base/status.h"
#include "core/base/text.h"
#include "server/bucket/bucket.h"

namespace torchd {

class S3 {
 public:
  S3() = default;
  S3(const S3&) = delete;
  S3& operator=(const S3&) = delete;
  ~S3();

  const Aws::S3::S3Client& client();

  std::atomic<bool> is_stopping = false;

 private:
  absl::once_flag started_;
  Aws::SDKOptions options_;
  std::unique_ptr<Aws::S3::S3Client> client_;
};

bool IsTransient(const Aws::S3::S3Error& error);

absl::Status StatusOf(const Aws::S3::S3Error& error);

// For Content-MD5, which every S3 server checks; many lack the newer checksums.
std::string Md5Of(const std::string& bytes);

template <typename Request>
void SetBody(Request& request, const std::string& bytes) {
  request.SetContentMD5(Md5Of(bytes));
  request.SetContentLength(std::ssize(bytes));
  request.SetBody(std::make_shared<Aws::StringStream>(bytes));
}

template <typename Request>
Request Bucket::RequestFor(std::string_view key) const {
  Request request;
  request.SetBucket(name_);
  if constexpr (requires { request.SetKey(""); }) {
    request.SetKey(absl::StrCat(prefix_, key));
  } else {
    request.SetPrefix(absl::StrCat(prefix_, key));
  }
  return request;
}

template <typename Send, typename... Request>
auto Bucket::Retried(std::string_view action, std::string_view key, const Send& send,
                     const Request&... request) const {
  const absl::Time start = absl::Now();
  for (int failures = 1;; ++failures) {
    auto outcome = std::invoke(send, s3_->client(), request...);
    using Result = absl::StatusOr<std::remove_cvref_t<decltype(outcome.GetResult())>>;
    if (outcome.IsSuccess()) return Result(outcome.GetResultWithOwnership());
    if (retries_ && !s3_->is_stopping && IsTransient(outcome.GetError()) &&
        BackOff(failures, start))
      continue;
    return Result(Annotate(StatusOf(outcome.GetError()),
                           absl::StrCat("cannot ", action, " ", Quote(UrlOf(key)))));
  }
}

}  // namespace torchd
