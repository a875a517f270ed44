// Which daemon torchctl talks to, and as whom.
#pragma once

#include <filesystem>
#include <string>

#include "client/cpp/client.h"
#include "core/base/status.h"

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}  // namespace CLI

namespace torchd::cli {

struct Endpoint {
  std::string server = "127.0.0.1:8001";
  client::Security security;
  std::filesystem::path token_file;
};

void AddEndpointOptions(CLI::App& app, Endpoint& endpoint);

// Without a token file, the token is $TORCHD_TOKEN. No flag takes a token: `ps` would show it.
absl::StatusOr<client::Client> Connect(Endpoint endpoint);

}  // namespace torchd::cli
