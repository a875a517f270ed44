#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace torchd::cli {

// A parsed command line.
struct Invocation {
  std::string server = "127.0.0.1:8001";
  bool json = false;
  absl::Duration timeout = absl::InfiniteDuration();

  std::string command;
  std::string model;
  int64_t version = 0;
  std::string method;
  std::vector<std::string> inputs;  // NAME=VALUE
  std::vector<std::string> kinds;   // NAME=KIND
  std::string path;
  std::string request_id;
  int64_t if_current = -1;  // negative if not given
  bool automatic = false;
};

// Returns what to print.
absl::StatusOr<std::string> Run(const Invocation& given);

}  // namespace torchd::cli
