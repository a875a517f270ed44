// A version in memory.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "core/config/model_config.h"
#include "core/dispatch/traffic.h"
#include "core/module/module.h"
#include "core/rollout/trial.h"
#include "core/store/records.h"
#include "core/tensor/memory_budget.h"
#include "core/version/batch_verdicts.h"
#include "core/version/interface.h"

namespace torchd {

// What a version has done since it came into memory, shadows aside.
struct VersionTotals {
  std::atomic<int64_t> answered = 0;
  std::atomic<int64_t> rows = 0;      // of those; one each, unless the model takes batches
  std::atomic<int64_t> queue_ns = 0;  // likewise
  std::atomic<int64_t> run_ns = 0;
  std::atomic<int64_t> failed = 0;  // for any reason, before a run or in one
  std::atomic<int64_t> failed_ns = 0;
  std::atomic<int64_t> runs = 0;
  std::atomic<int64_t> last_request_ms = 0;
};

// A request pins its version by shared_ptr, and the last owner hands it to a background thread.
// Once it is published only its thread-safe members change, and each replica, through its own
// worker.
struct Version {
  // What an operator should know about it, though it serves.
  std::vector<std::string> Warnings() const;

  VersionRecord record;
  ModelConfig config;
  Interface interface;
  std::shared_ptr<Traffic> traffic;
  MemoryBudget* budget = nullptr;
  absl::Duration max_check_time;  // for a run that no client asked for; zero is no limit
  absl::Duration max_run_time;    // for a client's; likewise
  bool has_masks = false;         // it gave infinities at warm-up, so they count as no error
  bool is_random = false;         // it answered one request in two ways
  absl::Status zeros_result;      // of its warm-up on zeros, if it had one
  BatchVerdicts batching;
  Padding padding;
  std::string optimization;  // what was done, or why nothing was
  std::atomic<int64_t> last_run_ns = 0;
  std::vector<std::atomic<int64_t>> sampled_at;  // when each method's request was last kept, in µs
  std::atomic<int64_t> requests = 0;             // that it has run, shadows aside
  std::atomic<int64_t> errors = 0;               // failed runs, and the next
  std::atomic<int64_t> non_finite = 0;
  Trial trial;
  VersionTotals totals;
  std::atomic<bool> was_published = false;
  std::atomic<int64_t> open_streams = 0;
  std::atomic<int64_t> stream_bytes = 0;

  // In this order: each must outlive those after it.
  std::shared_ptr<const Module> module;
  std::unique_ptr<PreparedModule> prepared;
  std::vector<std::unique_ptr<Replica>> replicas;  // one for each worker
};

}  // namespace torchd
