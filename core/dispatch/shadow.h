// Gives a version copies of requests, and compares its answers with the live ones.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/synchronization/mutex.h"

#include "core/dispatch/call.h"
#include "core/dispatch/dispatcher.h"
#include "core/dispatch/live_version.h"
#include "core/rollout/split.h"
#include "core/tensor/distance.h"

namespace torchd {

struct ShadowReport {
  std::array<int64_t, 4> counts{};  // by ShadowResult
  std::string last_error;

  // Totals over the requests that it answered.
  absl::Duration run_time;
  absl::Duration live_run_time;

  // Over those that were compared.
  double largest_change = 0;
  double largest_relative_change = 0;
  double total_relative_change = 0;

  int64_t count(ShadowResult result) const { return counts[static_cast<size_t>(result)]; }
};

// Thread-safe.
class Shadow : public std::enable_shared_from_this<Shadow> {
 public:
  Shadow(std::shared_ptr<LiveVersion> version, double percent)
      : version_(std::move(version)), percent_(percent) {}

  // If `live` is sampled, arranges for a copy to run on the shadow after `live` is answered. Never
  // blocks.
  // REQUIRES: `live` has not been submitted yet, and `dispatcher` will run it.
  void MaybeCopy(PredictCall& live, Dispatcher& dispatcher);

  // Stops the copies that are running or waiting.
  void End() { has_ended_ = true; }

  ShadowReport Report() const;

 private:
  class Copy;

  void Record(const absl::StatusOr<PredictResponse>& response, const PredictResponse& live);

  const std::shared_ptr<LiveVersion> version_;
  const double percent_;
  EvenSplit split_;
  std::atomic<bool> has_ended_ = false;
  std::atomic<size_t> copies_ = 0;
  std::atomic<size_t> copied_bytes_ = 0;
  mutable absl::Mutex mutex_;
  ShadowReport report_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace torchd
