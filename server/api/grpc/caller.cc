#include "server/api/grpc/caller.h"

#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_replace.h"
#include "grpc/grpc_security_constants.h"
#include "grpcpp/security/auth_context.h"

namespace torchd {
namespace {

std::string_view MetadataValue(const grpc::CallbackServerContext& context, const char* key) {
  const auto found = context.client_metadata().find(key);
  if (found == context.client_metadata().end()) return "";
  return {found->second.data(), found->second.size()};
}

Credentials CredentialsOf(const Access& access, const grpc::CallbackServerContext& context) {
  Credentials credentials{.authorization = MetadataValue(context, "authorization"),
                          .origin = MetadataValue(context, "origin")};
  if (!access.needs_certificate()) return credentials;
  const std::shared_ptr<const grpc::AuthContext> peer = context.auth_context();
  if (peer == nullptr || peer->FindPropertyValues(GRPC_X509_PEM_CERT_PROPERTY_NAME).empty())
    return credentials;
  std::vector<std::string>& names = credentials.certificate.emplace();
  for (const char* property :
       {GRPC_X509_CN_PROPERTY_NAME, GRPC_PEER_DNS_PROPERTY_NAME, GRPC_PEER_URI_PROPERTY_NAME}) {
    for (const grpc::string_ref& name : peer->FindPropertyValues(property))
      names.emplace_back(name.data(), name.size());
  }
  return credentials;
}

}  // namespace

Caller CallerOf(const Access& access, const grpc::CallbackServerContext& context) {
  Credentials credentials = CredentialsOf(access, context);
  const std::string peer = context.peer();  // like "ipv4:10.0.0.7:5000" or "ipv6:%5B::1%5D:5000"
  credentials.peer = absl::StrReplaceAll(peer.substr(0, peer.rfind(':')),
                                         {{"ipv4:", ""}, {"ipv6:%5B", ""}, {"%5D", ""}});
  return access.Identify(std::move(credentials));
}

absl::Status CheckMayPredict(const Access& access, const grpc::CallbackServerContext& context,
                             std::string_view model) {
  if (!access.guards_inference()) return absl::OkStatus();
  return access.Identify(CredentialsOf(access, context)).Check(role::kPredict, model);
}

std::string RequestIdOf(const grpc::CallbackServerContext& context, std::string_view given) {
  return std::string(given.empty() ? MetadataValue(context, "x-request-id") : given);
}

}  // namespace torchd
