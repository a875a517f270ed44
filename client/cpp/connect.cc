#include <memory>
#include <string>
#include <utility>

#include "absl/strings/match.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/security/credentials.h"

#include "client/cpp/call.h"
#include "core/base/status.h"
#include "core/base/token.h"
#include "core/format/byte_source.h"

namespace torchd::client {
namespace {

std::shared_ptr<grpc::Channel> ChannelTo(
    const std::string& address, const std::shared_ptr<grpc::ChannelCredentials>& credentials) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  // gRPC's own retries have no limit, and can spin if a daemon short of memory closes an idle
  // connection just as a call starts.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  // gRPC would send even loopback through $http_proxy.
  if (address.starts_with("127.") || address.starts_with("localhost:") ||
      address.starts_with("[::1]")) {
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  }
  return grpc::CreateCustomChannel(address, credentials, arguments);
}

// gRPC treats an empty file as no file, and gives no useful error for a malformed file.
absl::StatusOr<std::string> ReadPem(const std::filesystem::path& file, std::string_view what) {
  if (file.empty()) return "";
  ABSL_ASSIGN_OR_RETURN(std::string text, ReadFile(file));
  if (absl::StrContains(text, absl::StrCat(what, "-----")) && !absl::StrContains(text, "ENCRYPTED"))
    return text;
  return InvalidArgument(Quote(file.native()), " holds no ", what, " in unencrypted PEM form");
}

}  // namespace

Client::Client(Connection connection)
    : connection_(std::make_shared<const Connection>(std::move(connection))) {}

Client::Client(const std::string& address)
    : Client(Connection{address, ChannelTo(address, grpc::InsecureChannelCredentials())}) {}

absl::StatusOr<Client> Client::Connect(const std::string& address, const Security& security) {
  if (security.client_cert.empty() != security.client_key.empty())
    return InvalidArgument("a client certificate and its key go together");
  std::string authorization;
  if (!security.token.empty()) {
    ABSL_ASSIGN_OR_RETURN(const std::string token, TokenIn(security.token));
    authorization = "Bearer " + token;
  }
  grpc::SslCredentialsOptions tls;
  ABSL_ASSIGN_OR_RETURN(tls.pem_root_certs, ReadPem(security.server_ca, "CERTIFICATE"));
  ABSL_ASSIGN_OR_RETURN(tls.pem_cert_chain, ReadPem(security.client_cert, "CERTIFICATE"));
  ABSL_ASSIGN_OR_RETURN(tls.pem_private_key, ReadPem(security.client_key, "PRIVATE KEY"));
  const bool has_tls = security.tls || !security.server_ca.empty() || !security.client_cert.empty();
  return Client(Connection{
      address,
      ChannelTo(address, has_tls ? grpc::SslCredentials(tls) : grpc::InsecureChannelCredentials()),
      has_tls, std::move(authorization)});
}

}  // namespace torchd::client
