#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"

#include "client/cli/endpoint.h"
#include "client/cpp/client.h"
#include "core/base/status.h"

namespace torchd::cli {

// A parsed command line.
struct Invocation {
  Endpoint endpoint;
  bool json = false;
  absl::Duration timeout = absl::InfiniteDuration();

  std::string command;
  std::string model;
  std::string version;        // a number or a label; empty for the current version
  std::string other_version;  // the second version of `diff`
  std::string method;
  std::string routing_key;
  int32_t priority = 0;
  std::vector<std::string> inputs;  // NAME=VALUE
  std::vector<std::string> outputs;
  std::vector<std::string> kinds;  // NAME=KIND
  std::string path;
  std::string label;
  std::string shell;
  std::optional<double> percent;
  bool off = false;  // removes the label, or ends the canary or the shadow
  bool create = false;
  bool wait = false;  // for the fleet's other members
  absl::Duration wait_timeout = absl::Minutes(5);
  client::ChangeOptions change;
  client::PushOptions push;
  client::PullOptions pull;
  client::WatchOptions watch{.history = 10};
};

// Returns what to print. `watch` prints as it goes.
absl::StatusOr<std::string> Run(const Invocation& given);

}  // namespace torchd::cli
