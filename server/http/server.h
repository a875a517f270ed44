// An asynchronous HTTP/1.1 server.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/time/time.h"

#include "core/base/status.h"
#include "server/access/reloaded.h"
#include "server/access/tls.h"
#include "server/http/exchange.h"

namespace torchd {

// Serves on threads of its own until it is destroyed, which waits for every reply that is owed.
class HttpServer {
 public:
  struct Options {
    std::string host;
    int port = 0;  // 0 picks a free port
    uint64_t max_body_bytes = 0;
    uint64_t max_total_body_bytes = 0;  // for unanswered requests; one body always fits
    int long_work_threads = 1;
    const Reloaded<TlsIdentity>* tls = nullptr;

    // Called before a request's body is read. If it returns a response, the body is not read.
    std::function<std::optional<HttpResponse>(const HttpRequest&)> screen;
  };

  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(const Options& options,
                                                           HttpHandler handler);
  virtual ~HttpServer() = default;

  virtual int port() const = 0;

  // From now on each reply closes its connection, so that the client finds another server.
  virtual void StopKeepingAlive() = 0;

  // Lowers the bound on all bodies together, for as long as memory is short.
  virtual void LimitBodies(uint64_t bytes) = 0;

  // Waits until no request is being answered, or the deadline has passed.
  virtual void Drain(absl::Time deadline) = 0;
};

}  // namespace torchd
