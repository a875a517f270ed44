// What the --http port serves: the Open Inference Protocol under /v2, the routes for texts and
// images, and the status page.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "core/tensor/background_pool.h"
#include "server/api/open_inference/catalog.h"
#include "server/api/tasks/task_routes.h"
#include "server/http/exchange.h"
#include "server/status/page.h"

namespace torchd {

// REQUIRES: this object outlives the HTTP server that calls it.
class Routes {
 public:
  Routes(const oip::Catalog& catalog, const Access::Options& access, uint64_t max_body_bytes)
      : catalog_(catalog),
        access_(access),
        max_body_bytes_(max_body_bytes),
        tasks_(catalog, max_body_bytes),
        page_(catalog.registry()) {}

  // Answers the health probes, which are open to anyone on any port. Nullopt for other paths.
  static std::optional<HttpResponse> Probe(const oip::Catalog& catalog, const HttpRequest& request);

  // Refuses an unauthorised caller from the headers alone, so that the body need not be read.
  std::optional<HttpResponse> Screen(const HttpRequest& head) const;

  void Handle(const std::shared_ptr<HttpExchange>& exchange);

  // Refuses new inference requests and changes from now on. Thread-safe.
  void Stop() { is_stopping_ = true; }

 private:
  using Path = std::span<const std::string>;

  // Each gives nothing if the reply will come later.
  std::optional<HttpResponse> Route(Path path, const std::shared_ptr<HttpExchange>& exchange);
  std::optional<HttpResponse> RoutePage(const Caller& caller, Path path,
                                        const std::shared_ptr<HttpExchange>& exchange);
  std::optional<HttpResponse> RouteModel(const Caller& caller, Path path,
                                         const std::shared_ptr<HttpExchange>& exchange);
  std::optional<HttpResponse> RouteRepository(const Caller& caller, Path path,
                                              const std::shared_ptr<HttpExchange>& exchange);

  Caller Identify(const HttpRequest& request) const;

  const oip::Catalog& catalog_;
  const Access access_;
  const uint64_t max_body_bytes_;
  const api::TaskRoutes tasks_;
  StatusPage page_;
  std::atomic<bool> is_stopping_ = false;
  BackgroundPool changes_{"torchd-admin", 32};
  BackgroundPool readers_{"torchd-status", 4};
};

}  // namespace torchd
