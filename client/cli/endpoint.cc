#include "client/cli/endpoint.h"

#include <cstdlib>

#include "CLI/CLI.hpp"

#include "core/base/text.h"
#include "core/base/token.h"
#include "core/format/byte_source.h"

namespace torchd::cli {

void AddEndpointOptions(CLI::App& app, Endpoint& endpoint) {
  const auto add_file = [&](const char* flag, std::filesystem::path& file, const char* help) {
    return app.add_option(flag, file, help)->type_name("FILE");
  };
  client::Security& security = endpoint.security;
  app.add_option("--server", endpoint.server, "torchd's gRPC address")
      ->type_name("HOST:PORT")
      ->capture_default_str();
  app.add_flag("--tls", security.tls, "Use TLS; the next three flags imply it");
  add_file("--server-ca", security.server_ca, "Trust these authorities, and not the system's");
  add_file("--client-cert", security.client_cert, "The certificate to show, for mutual TLS");
  add_file("--client-key", security.client_key, "Its private key");
  add_file("--token-file", endpoint.token_file, "Send the token in it, and not $TORCHD_TOKEN");
}

absl::StatusOr<client::Client> Connect(Endpoint endpoint) {
  if (!endpoint.token_file.empty()) {
    absl::StatusOr<std::string> text = ReadFile(endpoint.token_file);
    // The error omits the file's name, which may be the token itself, given by mistake.
    if (!text.ok()) return NotFound("the --token-file is missing, or cannot be read");
    endpoint.security.token = *std::move(text);
    ABSL_RETURN_IF_ERROR(
        Annotate(TokenIn(endpoint.security.token).status(), Quote(endpoint.token_file.native())));
  } else if (const char* token = std::getenv("TORCHD_TOKEN")) {
    endpoint.security.token = token;
  }
  return client::Client::Connect(endpoint.server, endpoint.security);
}

}  // namespace torchd::cli
