// Automatic rollback: decides whether a new version's failures are its own, and acts on that.

#pragma once

#include <cstdint>
#include <string>

#include "absl/synchronization/mutex.h"

#include "core/base/status.h"
#include "core/serving/committer.h"

namespace torchd {

// A failed request may just be malformed, so the judge runs it again on a baseline: an earlier
// version. It counts against the new version only if the baseline does better. Thread-safe.
class TrialJudge {
 public:
  TrialJudge(const ResidentSet& resident_set, const Router& router, Committer& committer)
      : resident_set_(resident_set), router_(router), committer_(committer) {}

  // Judges the suspects in the version's trial. Takes the version's traffic away if it has failed,
  // and ends the trial if it has passed. Blocks.
  void Judge(LiveVersion& live);

  // Lets go of the baselines that no trial needs any more. Does not block.
  void DropUnusedBaselines();

 private:
  absl::StatusOr<LiveVersions> BaselinesFor(const LiveVersion& live);
  void Withdraw(const LiveVersion& live, const std::string& reason, int64_t fallback);
  void Acquit(LiveVersion& live);

  const ResidentSet& resident_set_;
  const Router& router_;
  Committer& committer_;
  absl::Mutex mutex_;
  LiveVersions baselines_ ABSL_GUARDED_BY(mutex_);  // those that had to be loaded to judge by
};

}  // namespace torchd
