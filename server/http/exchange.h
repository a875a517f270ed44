// One HTTP request, and the way to answer it.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/any_invocable.h"

#include "core/base/status.h"

namespace torchd {

struct HttpRequest {
  std::string method;  // HEAD is passed as GET
  std::string path;    // still percent-encoded, and without its query
  std::map<std::string, std::string, std::less<>> headers;  // by their names in lower case
  std::string body;
  std::string peer;                                     // the client's address
  std::optional<std::vector<std::string>> certificate;  // the client certificate's names

  // Empty if there is none.
  std::string_view Header(std::string_view name) const {
    const auto found = headers.find(name);
    return found != headers.end() ? std::string_view(found->second) : "";
  }
};

struct HttpResponse {
  int status = 200;
  std::string content_type = "application/json";
  std::string body;
  std::vector<std::pair<std::string, std::string>> headers;
};

// {"error": "..."}
HttpResponse ErrorResponse(int status, std::string_view message);
HttpResponse ErrorResponse(const absl::Status& error);

HttpResponse WrongMethod(const char* allowed);

// Quotes `text` as a JSON string. Bytes that are not UTF-8 are replaced.
std::string JsonString(std::string_view text);

// Thread-safe, except for `request`.
class HttpExchange {
 public:
  virtual ~HttpExchange() = default;

  // REQUIRES: called exactly once.
  virtual void Reply(HttpResponse response) = 0;

  // Runs `work` on the server's thread, or on a pool if `takes_long`. `work` must not throw.
  // REQUIRES: Reply has not been called.
  virtual void Run(bool takes_long, absl::AnyInvocable<void() &&> work) = 0;

  // Whether the client has gone, or the server has stopped waiting. Reply must still be called.
  virtual bool abandoned() const = 0;

  // Calls `callback` when abandoned() becomes true, unless Reply has been called by then.
  virtual void OnAbandoned(std::function<void()> callback) = 0;

  HttpRequest request;
};

// Called on the server's thread, so it must not block.
using HttpHandler = std::function<void(const std::shared_ptr<HttpExchange>&)>;

}  // namespace torchd
