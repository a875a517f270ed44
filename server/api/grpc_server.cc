#include "server/api/grpc_server.h"

#include <algorithm>
#include <climits>
#include <vector>

#include "absl/time/clock.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/security/tls_certificate_provider.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"

#include "core/base/text.h"
#include "server/api/grpc/status.h"

namespace torchd {

namespace {

constexpr int kMaxGrpcConnections = 4096;
constexpr int kMaxCallsPerConnection = 4096;
constexpr int kMaxMetadataBytes = 32 << 10;
// How far a client may send ahead of what a call has read.
constexpr int kWindowBytes = 4 << 20;

// Answers unknown methods with an error message, where gRPC would give none.
class UnknownMethods final : public grpc::CallbackGenericService {
  grpc::ServerGenericBidiReactor* CreateReactor(
      grpc::GenericCallbackServerContext* context) override {
    const std::string& method = context->method();
    return new RefusedStream<grpc::ServerGenericBidiReactor>(Unimplemented(
        "there is no method ", Quote(method),
        method.starts_with("/inference.") ? absl::StrCat("; ", oip::kMissingExtensions) : ""));
  }
};

}  // namespace

GrpcServer::GrpcServer(Registry& registry, const Access::Options& access)
    : access_(access), open_streams_(registry, access_) {}

GrpcServer::~GrpcServer() { Shutdown(absl::ZeroDuration()); }

absl::StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Start(Registry& registry,
                                                              Repository& repository,
                                                              const oip::Catalog& catalog,
                                                              const Options& options) {
  std::unique_ptr<GrpcServer> self(new GrpcServer(registry, options.access));
  self->inference_ = MakeInferenceService(registry, self->access_);
  self->admin_ = MakeAdminService(registry, repository, self->access_, options.admin);
  self->open_ = MakeOpenService(catalog, self->open_streams_, self->access_);
  self->unknown_methods_ = std::make_unique<UnknownMethods>();
  self->health_ = HealthService::Create([&catalog] { return catalog.ServerReady(); });

  std::shared_ptr<grpc::ServerCredentials> credentials = grpc::InsecureServerCredentials();
  if (options.tls != nullptr) {
    ABSL_ASSIGN_OR_RETURN(credentials, self->StartTls(*options.tls->Get()));
  }

  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  builder.AddListeningPort(options.address, credentials, &self->port_);
  builder.SetMaxReceiveMessageSize(options.max_message_bytes);
  builder.SetResourceQuota(self->buffers_);
  builder.AddChannelArgument(GRPC_ARG_MAX_ALLOWED_INCOMING_CONNECTIONS, kMaxGrpcConnections);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, kMaxCallsPerConnection);
  // By default the window grows with the link's speed, and can outgrow the limit on buffers. gRPC
  // then ends an upload only because the disk is slower than the link.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, kWindowBytes);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_FRAME_SIZE, kWindowBytes);
  // Set the soft and hard limits alike, as gRPC refuses at random between them.
  builder.AddChannelArgument(GRPC_ARG_MAX_METADATA_SIZE, kMaxMetadataBytes);
  builder.AddChannelArgument(GRPC_ARG_ABSOLUTE_MAX_METADATA_SIZE, kMaxMetadataBytes);
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, 60'000);
  // By default a second daemon would silently share the port.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  // By default a client that pings more often than every five minutes is dropped.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 5000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  // A client that has vanished would otherwise keep its streams for two hours.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 60'000);
  if (options.max_connection_age > absl::ZeroDuration()) {
    builder.AddChannelArgument(
        GRPC_ARG_MAX_CONNECTION_AGE_MS,
        static_cast<int>(std::clamp<int64_t>(absl::ToInt64Milliseconds(options.max_connection_age),
                                             1, INT_MAX)));
  }
  builder.RegisterService(self->inference_.get());
  builder.RegisterService(self->admin_.get());
  builder.RegisterService(self->open_.get());
  builder.RegisterCallbackGenericService(self->unknown_methods_.get());
  builder.RegisterService(&self->health_->service());
  self->server_ = builder.BuildAndStart();
  if (self->server_ == nullptr) {
    return Unavailable("cannot listen on ", options.address,
                       "; the port may be in use, or the address not this machine's");
  }
  return self;
}

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> GrpcServer::StartTls(
    const TlsIdentity& identity) {
  certificates_ = std::make_shared<grpc::experimental::InMemoryCertificateProvider>();
  ABSL_RETURN_IF_ERROR(UseIdentity(identity));
  ABSL_ASSIGN_OR_RETURN(auto tls,
                        grpc::experimental::TlsServerCredentialsOptions::Create(certificates_));
  if (!identity.client_ca.empty()) {
    tls.set_root_certificate_provider(certificates_);
    // The certificate is optional here, as health probes have none. Access checks all other calls.
    tls.set_cert_request_type(GRPC_SSL_REQUEST_CLIENT_CERTIFICATE_AND_VERIFY);
  }
  return grpc::experimental::TlsServerCredentials(tls);
}

absl::Status GrpcServer::UseIdentity(const TlsIdentity& identity) {
  if (!identity.client_ca.empty()) {
    ABSL_RETURN_IF_ERROR(certificates_->UpdateRoot(identity.client_ca));
  }
  return certificates_->UpdateIdentityKeyCertPair(std::vector{
      grpc::experimental::IdentityKeyOrSignerCertPair{identity.key, identity.certificate}});
}

void GrpcServer::LimitBuffers(int64_t bytes) {
  // However short memory is, a rollback or an unload must get through.
  buffers_.Resize(std::max<int64_t>(bytes, int64_t{16} << 20U));
}

void GrpcServer::Shutdown(absl::Duration grace) {
  if (server_ == nullptr) return;
  health_->Close();
  open_streams_.Stop();
  server_->Shutdown(absl::ToChronoTime(absl::Now() + grace));
  server_.reset();
}

}  // namespace torchd
