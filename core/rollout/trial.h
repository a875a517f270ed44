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

#include "core/config/model_config.h"
#include "core/dispatch/traffic.h"

namespace torchd {

// In order of gravity; the first three are Finiteness's.
enum class Fault : uint8_t { kNone, kInfinity, kNan, kError };

// Only a run shows whether a request is malformed, so a failure is a suspect until an earlier
// version has been tried on the same request. Thread-safe.
class Trial {
 public:
  struct Suspect {
    std::shared_ptr<const Probe> probe;
    Fault fault = Fault::kNone;
  };

  // How many of the suspects were each of these. The rest were malformed.
  struct Findings {
    int64_t guilty = 0;
    int64_t innocent = 0;
    int64_t inherited = 0;  // of the guilty, those on which the version before does no better
  };

  struct Verdict {
    std::string reason;
    bool is_inherited = false;  // so going back one version would not help
  };

  bool active() const { return active_.load(std::memory_order_relaxed); }

  // It runs until `end`, and beyond that until it has seen enough requests.
  void Start(const AutoRollbackConfig& config, absl::Time end);
  void Stop();

  // Calls `copy` only for a suspect. Returns true, once until EndJudging, when there is something
  // to judge, or the trial is over.
  bool Record(Fault fault, absl::FunctionRef<std::shared_ptr<const Probe>()> copy, absl::Time now);

  // Whether it has seen enough requests, and is within the bound so far.
  bool IsConvincing() const;
  bool IsOver(absl::Time now) const;

  bool HasSuspectsToJudge() const;

  // Nothing unless they need judging.
  std::optional<std::vector<Suspect>> TakeSuspects();

  // Takes the findings on those. If the bound is passed, says how, and counts afresh.
  std::optional<Verdict> Conclude(const Findings& findings);

  void EndJudging();

  // Holds on to a version that was loaded to judge by, until the trial stops.
  void Keep(std::shared_ptr<Version> baseline);
  std::vector<std::shared_ptr<Version>> Kept() const;

 private:
  struct Counts {
    int64_t answered = 0;
    int64_t failed = 0;
    int64_t inherited = 0;
    std::vector<Suspect> suspects;
    size_t suspect_bytes = 0;
  };

  bool IsFull() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  bool Passes(int64_t failed) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  bool NeedsJudging() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  bool Convinces() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  std::atomic<bool> active_ = false;
  mutable absl::Mutex mutex_;
  AutoRollbackConfig config_ ABSL_GUARDED_BY(mutex_);
  absl::Time end_ ABSL_GUARDED_BY(mutex_);
  Counts counts_ ABSL_GUARDED_BY(mutex_);
  bool judging_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::shared_ptr<Version>> kept_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace torchd
