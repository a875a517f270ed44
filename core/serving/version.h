// A version in memory.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "core/module/module.h"
#include "core/serving/batch_verdicts.h"
#include "core/serving/interface.h"
#include "core/serving/model_config.h"
#include "core/serving/traffic.h"
#include "core/store/records.h"

namespace torchd {

// A request pins its version by shared_ptr, and the last owner hands it to a background thread.
// Once it is published only `batching` and `sampled_at` change, and each replica, through its own
// worker.
struct Version {
  VersionRecord record;
  ModelConfig config;
  Interface interface;
  std::shared_ptr<Traffic> traffic;
  BatchVerdicts batching;
  std::vector<std::atomic<int64_t>> sampled_at;  // when each method's request was last kept, in µs

  // In this order: each must outlive those after it.
  std::shared_ptr<const Module> module;
  std::unique_ptr<PreparedModule> prepared;
  std::vector<std::unique_ptr<Replica>> replicas;  // one for each worker
};

}  // namespace torchd
