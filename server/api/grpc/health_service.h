#pragma once

#include <functional>
#include <memory>

#include "grpcpp/impl/service_type.h"

namespace torchd {

// grpc.health.v1.Health. "liveness" is always serving; "", "readiness" and torchd's own services
// are serving when the daemon is ready. Thread-safe.
class HealthService {
 public:
  // `ready` must not block.
  static std::unique_ptr<HealthService> Create(std::function<bool()> ready);
  virtual ~HealthService() = default;

  virtual grpc::Service& service() = 0;

  // Tells watchers of any change.
  virtual void Refresh() = 0;

  // Ends the watchers' streams, which would otherwise hold up a shutdown.
  virtual void Close() = 0;
};

}  // namespace torchd
