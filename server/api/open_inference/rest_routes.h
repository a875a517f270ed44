// What the --http port serves: the Open Inference Protocol under /v2, and the status page.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "core/tensor/background_pool.h"
#include "server/api/open_inference/catalog.h"
#include "server/http/exchange.h"
#include "server/status/page.h"

namespace torchd {

// REQUIRES: it outlives the server that calls it.
class Routes {
 public:
  Routes(const oip::Catalog& catalog, const Access::Options& access, uint64_t max_body_bytes)
      : catalog_(catalog),
        access_(access),
        max_body_bytes_(max_body_bytes),
        page_(catalog.registry()) {}

  // The health probes, which anyone may ask, on any port. Nothing for another path.
  static std::optional<HttpResponse> Probe(const oip::Catalog& catalog, const HttpRequest& request);

  // A refusal, if the caller is one whose body need not be read.
  std::optional<HttpResponse> Screen(const HttpRequest& head) const;

  void Handle(const std::shared_ptr<HttpExchange>& exchange);

  // From now on it starts no inference and no change. Thread-safe.
  void Stop() { is_stopping_ = true; }

 private:
  using Path = std::span<const std::string>;

  // Each gives nothing if the reply will come later.
  std::optional<HttpResponse> Route(Path path, const std::shared_ptr<HttpExchange>& exchange);
  std::optional<HttpResponse> RoutePage(Path path, const std::shared_ptr<HttpExchange>& exchange);
  std::optional<HttpResponse> RouteModel(const Caller& caller, Path path,
                                         const std::shared_ptr<HttpExchange>& exchange);
  std::optional<HttpResponse> RouteRepository(const Caller& caller, Path path,
                                              const std::shared_ptr<HttpExchange>& exchange);

  Caller Identify(const HttpRequest& request, std::string_view authorization) const;

  const oip::Catalog& catalog_;
  const Access access_;
  const uint64_t max_body_bytes_;
  StatusPage page_;
  std::atomic<bool> is_stopping_ = false;
  BackgroundPool changes_{"torchd-admin", 32};
  BackgroundPool readers_{"torchd-status", 4};
};

}  // namespace torchd
