#include "server/bucket/s3.h"

#include <cstdlib>
#include <initializer_list>

#include "aws/core/auth/AWSCredentialsProviderChain.h"
#include "aws/core/client/DefaultRetryStrategy.h"
#include "aws/core/utils/HashingUtils.h"
#include "aws/crt/io/Bootstrap.h"

namespace torchd {
namespace {

using Aws::Http::HttpResponseCode;

std::string FirstVariable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const char* value = std::getenv(name); value != nullptr && *value != '\0') return value;
  }
  return "";
}

// The SDK's default would start a thread for every two cores, just to fetch credentials.
std::shared_ptr<Aws::Crt::Io::ClientBootstrap> SmallBootstrap() {
  Aws::Crt::Io::EventLoopGroup loops(1);
  Aws::Crt::Io::DefaultHostResolver resolver(loops, 8, 30);
  auto bootstrap = std::make_shared<Aws::Crt::Io::ClientBootstrap>(loops, resolver);
  bootstrap->EnableBlockingShutdown();
  return bootstrap;
}

Aws::S3::S3ClientConfiguration ClientConfiguration() {
  // Off EC2, asking the instance for its region would cost seconds.
  Aws::S3::S3ClientConfiguration config({.shouldDisableIMDS = true});
  config.endpointOverride = FirstVariable({"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"});
  config.useVirtualAddressing = config.endpointOverride.empty();
  config.caFile = FirstVariable({"AWS_CA_BUNDLE"});
  config.allowSystemProxy = true;
  config.connectTimeoutMs = 3000;
  config.requestTimeoutMs = 10'000;  // without any data, not in total
  config.disableExpectHeader = true;
  config.checksumConfig = {Aws::Client::RequestChecksumCalculation::WHEN_REQUIRED,
                           Aws::Client::ResponseChecksumValidation::WHEN_REQUIRED};
  // No SDK retries: a repeated conditional write would mistake its own first try for a rival's.
  config.retryStrategy = std::make_shared<Aws::Client::DefaultRetryStrategy>(0);
  return config;
}

std::string HintFor(const Aws::S3::S3Error& error) {
  if (error.ResponseHeaderExists("x-amz-bucket-region") &&
      (error.GetResponseCode() == HttpResponseCode::MOVED_PERMANENTLY ||
       error.GetExceptionName() == "AuthorizationHeaderMalformed"))
    return "; set AWS_REGION to " + error.GetResponseHeaders().at("x-amz-bucket-region");
  if (error.GetResponseCode() != HttpResponseCode::FORBIDDEN) return "";
  return "; check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the role, and what they allow";
}

}  // namespace

std::shared_ptr<S3> MakeS3() { return std::make_shared<S3>(); }

void StopRetrying(S3& s3) { s3.is_stopping = true; }

S3::~S3() {
  if (client_ == nullptr) return;
  client_.reset();
  Aws::ShutdownAPI(options_);
}

const Aws::S3::S3Client& S3::client() {
  absl::call_once(started_, [this] {
    options_.cryptoOptions.initAndCleanupOpenSSL = false;
    options_.httpOptions.compliantRfc3986Encoding = true;
    options_.httpOptions.preservePathSeparators = true;
    options_.ioOptions.clientBootstrap_create_fn = SmallBootstrap;
    Aws::InitAPI(options_);
    client_ = std::make_unique<Aws::S3::S3Client>(
        std::make_shared<Aws::Auth::DefaultAWSCredentialsProviderChain>(), nullptr,
        ClientConfiguration());
  });
  return *client_;
}

bool IsTransient(const Aws::S3::S3Error& error) {
  const HttpResponseCode code = error.GetResponseCode();
  return code != HttpResponseCode::NOT_IMPLEMENTED &&
         (error.ShouldRetry() || code >= HttpResponseCode::INTERNAL_SERVER_ERROR ||
          code == HttpResponseCode::TOO_MANY_REQUESTS);
}

absl::Status StatusOf(const Aws::S3::S3Error& error) {
  const HttpResponseCode code = error.GetResponseCode();
  if (error.GetExceptionName() == "NoSuchBucket") return Unavailable("there is no such bucket");
  if (code == HttpResponseCode::NOT_FOUND) return NotFound("it does not exist");
  if (code == HttpResponseCode::NOT_MODIFIED) return absl::AlreadyExistsError("it has not changed");
  if (code == HttpResponseCode::REQUESTED_RANGE_NOT_SATISFIABLE)
    return absl::OutOfRangeError("it ends early");
  if (code == HttpResponseCode::PRECONDITION_FAILED || code == HttpResponseCode::CONFLICT)
    return absl::AbortedError("it has changed");
  if (error.GetErrorType() == Aws::S3::S3Errors::NETWORK_CONNECTION)
    return Unavailable("the bucket does not answer: " + Printable(error.GetMessage()));
  return Unavailable(
      Printable(absl::StrCat("the bucket answered ", static_cast<int>(code), " ",
                             error.GetExceptionName(), ": ", error.GetMessage(), HintFor(error))));
}

std::string Md5Of(const std::string& bytes) {
  return Aws::Utils::HashingUtils::Base64Encode(Aws::Utils::HashingUtils::CalculateMD5(bytes));
}

}  // namespace torchd
