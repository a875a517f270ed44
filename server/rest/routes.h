// What the --http port serves: the Open Inference Protocol under /v2, and the status page.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "core/serving/background_pool.h"
#include "server/http/exchange.h"
#include "server/oip/catalog.h"
#include "server/status/page.h"

namespace torchd {

// REQUIRES: it outlives the server that calls it.
class Routes {
 public:
  struct Options {
    bool is_loopback = true;
    bool insecure_admin = false;
    uint64_t max_body_bytes = 0;
  };

  Routes(const oip::Catalog& catalog, const Options& options)
      : catalog_(catalog), options_(options), page_(catalog.registry()) {}

  void Handle(const std::shared_ptr<HttpExchange>& exchange);

  // From now on it starts no inference and no change. Thread-safe.
  void Stop() { is_stopping_ = true; }

 private:
  using Path = std::span<const std::string>;

  // Each gives nothing if the reply will come later.
  std::optional<HttpResponse> Route(Path path, const std::shared_ptr<HttpExchange>& exchange);
  std::optional<HttpResponse> RouteModel(Path path, const std::shared_ptr<HttpExchange>& exchange);
  std::optional<HttpResponse> RouteRepository(Path path,
                                              const std::shared_ptr<HttpExchange>& exchange);

  absl::Status CheckAdmin(const HttpRequest& request) const;

  const oip::Catalog& catalog_;
  const Options options_;
  StatusPage page_;
  std::atomic<bool> is_stopping_ = false;
  BackgroundPool changes_{"torchd-admin", 32};
  BackgroundPool readers_{"torchd-status", 4};
};

}  // namespace torchd
