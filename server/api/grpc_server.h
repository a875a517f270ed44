#pragma once

#include <memory>
#include <string>

#include "absl/time/time.h"
#include "grpcpp/generic/callback_generic_service.h"
#include "grpcpp/resource_quota.h"

#include "core/base/status.h"
#include "server/access/tls.h"
#include "server/api/grpc/health_service.h"
#include "server/api/services.h"

namespace grpc {
class Server;
class ServerCredentials;
namespace experimental {
class InMemoryCertificateProvider;
}  // namespace experimental
}  // namespace grpc

namespace torchd {

class GrpcServer {
 public:
  struct Options {
    std::string address;  // HOST:PORT; port 0 takes any free one
    int max_message_bytes = 256 << 20;
    AdminOptions admin;
    Access::Options access;
    const Reloaded<TlsIdentity>* tls = nullptr;
    absl::Duration max_connection_age;  // zero is no limit
  };

  static absl::StatusOr<std::unique_ptr<GrpcServer>> Start(Registry& registry,
                                                           Repository& repository,
                                                           const oip::Catalog& catalog,
                                                           const Options& options);
  ~GrpcServer();

  int port() const { return port_; }
  HealthService& health() { return *health_; }

  // For the connections that come from now on. REQUIRES: the server has TLS.
  absl::Status UseIdentity(const TlsIdentity& identity);

  // Accepts no more calls, and waits for those it has. After `grace` they are cancelled.
  void Shutdown(absl::Duration grace);

  // Past about this many bytes of messages on their way in, gRPC ends calls with
  // RESOURCE_EXHAUSTED.
  void LimitBuffers(int64_t bytes);

 private:
  GrpcServer(Registry& registry, const Access::Options& access);

  absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> StartTls(const TlsIdentity& identity);

  const Access access_;
  std::shared_ptr<grpc::experimental::InMemoryCertificateProvider> certificates_;
  OpenStreams open_streams_;
  std::unique_ptr<grpc::CallbackGenericService> unknown_methods_;
  std::unique_ptr<grpc::Service> inference_;
  std::unique_ptr<grpc::Service> admin_;
  std::unique_ptr<grpc::Service> open_;
  std::unique_ptr<HealthService> health_;
  grpc::ResourceQuota buffers_{"torchd"};
  std::unique_ptr<grpc::Server> server_;
  int port_ = 0;
};

}  // namespace torchd
