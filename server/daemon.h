// Puts the daemon's parts together.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"

#include "core/base/status.h"
#include "server/access/address.h"
#include "server/access/secrets.h"
#include "server/bucket/bucket.h"

namespace torchd {

struct DaemonOptions {
  std::vector<std::filesystem::path> paths;
  std::vector<std::filesystem::path> libraries;
  std::filesystem::path state_dir;      // empty: under $XDG_STATE_HOME, keyed by `paths`
  std::optional<BucketAddress> bucket;  // the store, in place of a state folder
  bool read_only = false;               // no state folder, and nothing is stored
  std::string replica_name;             // empty: the host's name and the gRPC port
  Address grpc{"127.0.0.1", 8001};
  Address http{"127.0.0.1", 8000};
  Address metrics{"127.0.0.1", 8002};
  int workers = 0;  // 0 here or in `threads`: chosen to fit the CPUs
  int threads = 0;
  uint64_t max_message_bytes = uint64_t{256} << 20U;
  uint64_t max_upload_bytes = uint64_t{16} << 30U;
  uint64_t max_queued_bytes = uint64_t{1} << 30U;
  uint64_t max_pooled_bytes = uint64_t{256} << 20U;
  uint64_t max_memory_bytes = 0;
  absl::Duration max_check_time = absl::Minutes(2);
  absl::Duration max_run_time = absl::Minutes(1);
  absl::Duration poll_interval = absl::Seconds(1);
  absl::Duration max_connection_age = absl::ZeroDuration();
  absl::Duration drain_delay = absl::ZeroDuration();
  absl::Duration drain_timeout = absl::Seconds(30);
  bool ready_when_any_serves = false;
  SecurityOptions security;
  bool allow_module_upload = false;
};

// What must come before any model is loaded. RunDaemon does it too.
absl::Status PrepareProcess(const DaemonOptions& options);

// Serves until SIGTERM or SIGINT, then drains. REQUIRES: the process has no other thread yet.
absl::Status RunDaemon(DaemonOptions options);

}  // namespace torchd
