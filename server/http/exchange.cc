#include "server/http/exchange.h"

#include "absl/strings/str_cat.h"
#include "nlohmann/json.hpp"

namespace torchd {
namespace {

int HttpStatusOf(absl::StatusCode code) {
  using enum absl::StatusCode;
  switch (code) {
    case kInvalidArgument:
    case kFailedPrecondition:
    case kOutOfRange:
      return 400;
    case kUnauthenticated:
      return 401;
    case kPermissionDenied:
      return 403;
    case kNotFound:
      return 404;
    case kAborted:
      return 409;
    case kResourceExhausted:
      return 429;
    case kUnimplemented:
      return 501;
    case kUnavailable:
    case kCancelled:
      return 503;
    case kDeadlineExceeded:
      return 504;
    default:
      return 500;
  }
}

}  // namespace

std::string JsonString(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

HttpResponse ErrorResponse(int status, std::string_view message) {
  return {.status = status, .body = absl::StrCat(R"({"error":)", JsonString(message), "}")};
}

HttpResponse WrongMethod(const char* allowed) {
  HttpResponse response = ErrorResponse(405, absl::StrCat("use ", allowed));
  response.headers.emplace_back("Allow", allowed);
  return response;
}

HttpResponse ErrorResponse(const absl::Status& error) {
  HttpResponse response = ErrorResponse(HttpStatusOf(error.code()), error.message());
  if (absl::IsUnauthenticated(error)) response.headers.emplace_back("WWW-Authenticate", "Bearer");
  return response;
}

}  // namespace torchd
