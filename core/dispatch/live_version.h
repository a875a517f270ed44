// A version that is in memory: its constant facts, its replicas and its counters.

#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "core/dispatch/traffic.h"
#include "core/rollout/trial.h"
#include "core/version/batch_verdicts.h"
#include "core/version/batching.h"
#include "core/version/version.h"

namespace torchd {

// A version's counters since it was loaded. Shadow runs are not counted.
struct VersionTotals {
  // By request.
  std::atomic<int64_t> answered = 0;
  std::atomic<int64_t> failed = 0;  // for any reason, before a run or in one
  std::atomic<int64_t> failed_ns = 0;
  std::atomic<int64_t> last_request_ms = 0;
  // Over the answered requests. A request is one row, unless the model takes batches.
  std::atomic<int64_t> rows = 0;
  std::atomic<int64_t> queue_ns = 0;
  std::atomic<int64_t> run_ns = 0;
  // Over the requests that reached the model.
  std::atomic<int64_t> ran = 0;
  std::atomic<int64_t> errors = 0;  // the run failed, or its outputs were not finite
  std::atomic<int64_t> non_finite = 0;
  std::atomic<int64_t> runs = 0;  // a batch is one run
};

// Only in torchd's own code is it known which of a layer's inputs come from which request.
inline bool SharesBatches(const Version& a, const Version& b) {
  return a.prepared == b.prepared && a.padding.is_free;
}

// A request holds its version by shared_ptr, and the last holder hands it to a background thread to
// be freed. Thread-safe, except that only its own worker may touch each replica.
struct LiveVersion {
  using Replicas = std::vector<std::unique_ptr<Replica>>;

  // Shares the replicas of `sibling`, which may be null, if it has the same prepared module. Shares
  // its counters if it is the same version, and only waits to be replaced by this optimised one.
  LiveVersion(Version loaded, std::shared_ptr<Traffic> traffic, size_t workers,
              const LiveVersion* sibling)
      : version(std::move(loaded)),
        traffic(std::move(traffic)),
        shared_totals(sibling != nullptr && sibling->version.awaits_request &&
                              sibling->number() == number()
                          ? sibling->shared_totals
                          : std::make_shared<VersionTotals>()),
        sampled_at(version.interface.signatures().size()) {
    const bool is_twin = sibling != nullptr && sibling->version.prepared == version.prepared;
    replicas = is_twin ? sibling->replicas : std::make_shared<Replicas>(workers);
    batching = is_twin && SharesBatches(version, sibling->version)
                   ? sibling->batching
                   : std::make_shared<BatchVerdicts>(HasIndependentRows(version));
    if (version.config->batching.max_size < 2) batching->StopAll();
  }

  int64_t number() const { return version.record.number; }

  const Version version;
  const std::shared_ptr<Traffic> traffic;
  std::shared_ptr<Replicas> replicas;  // one for each worker; null until the worker needs it

  std::shared_ptr<BatchVerdicts> batching;  // versions that share this also share batches
  Trial trial;
  const std::shared_ptr<VersionTotals> shared_totals;
  VersionTotals& totals = *shared_totals;
  std::atomic<int64_t> last_run_ns = 0;
  // For each method, when a request was last copied to Traffic::recent, in Unix microseconds.
  std::vector<std::atomic<int64_t>> sampled_at;
  std::atomic<bool> was_published = false;
  std::atomic<int64_t> open_streams = 0;
  std::atomic<int64_t> stream_bytes = 0;
};

using LiveVersions = std::vector<std::shared_ptr<LiveVersion>>;

}  // namespace torchd
