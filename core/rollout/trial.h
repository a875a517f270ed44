// Counts a new version's failures, for automatic rollback. See docs/reference/rollout.md.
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

#include "core/store/records.h"
#include "core/version/recent_probes.h"

namespace torchd {

// How a request went, from best to worst. The first three values match those of Finiteness.
enum class Fault : uint8_t { kNone, kInfinity, kNan, kError };

// A request may fail because it is malformed, so a failed request is only a suspect until an
// earlier version (a baseline) has been tried on it. Thread-safe.
class Trial {
 public:
  struct Suspect {
    std::shared_ptr<const Probe> probe;
    Fault fault = Fault::kNone;
  };

  // What TrialJudge found. Suspects that are neither guilty nor innocent were malformed requests.
  struct Findings {
    int64_t guilty = 0;     // a baseline does better
    int64_t innocent = 0;   // no baseline does better
    int64_t inherited = 0;  // the guilty ones that the previous version fails too
  };

  struct Verdict {
    std::string reason;
    bool is_inherited = false;  // going back only one version would not help
  };

  bool active() const { return active_.load(std::memory_order_relaxed); }

  // The trial lasts until `end`, and beyond that until it has seen `min_requests`.
  void Start(const AutoRollbackConfig& config, absl::Time end);
  void Stop();

  // Counts a request, and calls `copy` if it failed. Returns true if there are suspects to judge or
  // the trial is over; after that it returns false until EndJudging.
  bool Record(Fault fault, absl::FunctionRef<std::shared_ptr<const Probe>()> copy, absl::Time now);

  // Whether the version has had enough requests, and is within the failure rate so far.
  bool IsConvincing() const;
  bool IsOver(absl::Time now) const;

  bool HasSuspectsToJudge() const;

  // Gives nothing unless the suspects could fail the version, or there is no room for more.
  std::optional<std::vector<Suspect>> TakeSuspects();

  // Counts the findings. If the version has failed, gives the verdict and starts the count again.
  std::optional<Verdict> Conclude(const Findings& findings);

  void EndJudging();

 private:
  struct Counts {
    int64_t answered = 0;
    int64_t failed = 0;
    int64_t inherited = 0;
    std::vector<Suspect> suspects;
    size_t suspect_bytes = 0;
  };

  bool IsFull() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  bool ExceedsFailureRate(int64_t failed) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  bool NeedsJudging() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  bool IsDoingWell() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  std::atomic<bool> active_ = false;
  mutable absl::Mutex mutex_;
  AutoRollbackConfig config_ ABSL_GUARDED_BY(mutex_);
  absl::Time end_ ABSL_GUARDED_BY(mutex_);
  Counts counts_ ABSL_GUARDED_BY(mutex_);
  bool judging_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace torchd
