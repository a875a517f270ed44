#include "server/grpc/server.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"

namespace torchd {

GrpcServer::GrpcServer(Registry& registry) : open_streams_(registry) {}

GrpcServer::~GrpcServer() { Shutdown(absl::ZeroDuration()); }

absl::StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Start(Registry& registry,
                                                              Repository& repository,
                                                              const oip::Catalog& catalog,
                                                              const Options& options) {
  std::unique_ptr<GrpcServer> self(new GrpcServer(registry));
  self->inference_ = MakeInferenceService(registry);
  self->admin_ = MakeAdminService(registry, repository, options.admin);
  self->open_ = MakeOpenService(catalog, self->open_streams_, options.admin.allowed);
  self->health_ = HealthService::Create([&catalog] { return catalog.ServerReady(); });

  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  builder.AddListeningPort(options.address, grpc::InsecureServerCredentials(), &self->port_);
  builder.SetMaxReceiveMessageSize(options.max_message_bytes);
  // By default a second daemon would silently share the port.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  // By default a client that pings more often than every five minutes is dropped.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 5000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  // A client that has vanished would otherwise keep its streams for two hours.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 60'000);
  builder.RegisterService(self->inference_.get());
  builder.RegisterService(self->admin_.get());
  builder.RegisterService(self->open_.get());
  builder.RegisterCallbackGenericService(self->unknown_methods_.get());
  builder.RegisterService(&self->health_->service());
  self->server_ = builder.BuildAndStart();
  if (self->server_ == nullptr) {
    return absl::UnavailableError(
        absl::StrCat("cannot listen on ", options.address,
                     "; the port may be in use, or the address not this machine's"));
  }
  return self;
}

void GrpcServer::Shutdown(absl::Duration grace) {
  if (server_ == nullptr) return;
  health_->Close();
  open_streams_.Stop();
  server_->Shutdown(absl::ToChronoTime(absl::Now() + grace));
  server_.reset();
}

}  // namespace torchd
