// A small asynchronous HTTP/1.1 server for probes and scrapes.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace torchd {

struct HttpResponse {
  int status = 200;
  std::string content_type = "application/json";
  std::string body;
};

// Serves on a thread of its own until it is destroyed.
class HttpServer {
 public:
  // By path. They answer GET and HEAD, and must not block.
  using Routes = std::map<std::string, std::function<HttpResponse()>, std::less<>>;

  // Port 0 takes any free one.
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(const std::string& host, int port,
                                                           Routes routes);
  virtual ~HttpServer() = default;

  virtual int port() const = 0;
};

}  // namespace torchd
