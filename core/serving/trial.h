// Counts a new version's failures, for automatic rollback. See docs/rollout.md.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

#include "core/serving/model_config.h"
#include "core/serving/traffic.h"

namespace torchd {

// In order of gravity; the first three are Finiteness's.
enum class Fault : uint8_t { kNone, kInfinity, kNan, kError };

// Only a run shows whether a request is malformed, so a failure is a suspect until the version
// before has been tried on the same request. Thread-safe.
class Trial {
 public:
  struct Suspect {
    std::shared_ptr<const Probe> probe;
    Fault fault = Fault::kNone;
  };

  // How many of the suspects were each of these. The rest were malformed.
  struct Findings {
    size_t guilty = 0;
    size_t innocent = 0;
  };

  bool active() const { return active_.load(std::memory_order_relaxed); }

  // It runs until `end`, and beyond that until it has seen enough requests.
  void Start(const AutoRollbackConfig& config, absl::Time end);
  void Stop();

  // Calls `copy` only for a suspect. Returns true, once until EndJudging, when the
  // suspects would pass the bound.
  bool Record(Fault fault, absl::FunctionRef<std::shared_ptr<const Probe>()> copy, absl::Time now);

  // A sample that stands for all the suspects so far; nothing unless they would pass the bound.
  std::optional<std::vector<Suspect>> TakeSuspects();

  // Takes the findings on that sample. If the bound is passed, says how, and counts afresh.
  std::optional<std::string> Conclude(const Findings& findings);

  void EndJudging();

 private:
  // Fractions, as a sample stands for more and as old requests fade.
  struct Counts {
    double answered = 0;
    double failed = 0;
    double suspected = 0;
    double in_sample_taken = 0;  // the suspects that the sample being judged stands for
    size_t sample_taken = 0;
    size_t sample_bytes = 0;
    std::vector<Suspect> sample;
  };

  bool Passes(double failed) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  std::atomic<bool> active_ = false;
  absl::Mutex mutex_;
  AutoRollbackConfig config_ ABSL_GUARDED_BY(mutex_);
  absl::Time end_ ABSL_GUARDED_BY(mutex_);
  Counts counts_ ABSL_GUARDED_BY(mutex_);
  bool judging_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace torchd
