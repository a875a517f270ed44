// Carries out every change to one model: prepare, commit, publish.

#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/clock_interface.h"
#include "absl/time/time.h"

#include "core/base/status.h"
#include "core/serving/change.h"
#include "core/serving/model_parts.h"
#include "core/serving/pins.h"
#include "core/serving/restorer.h"
#include "core/serving/turn.h"

namespace torchd {

// Only this class and its Restorer write a model's manifest, or behave differently for each kind of
// store.
//
// Thread-safe. The methods block, run one at a time, and belong on a background thread. Their
// errors name the model.
class Committer {
 public:
  explicit Committer(const ModelParts& parts);

  // A change that fails leaves everything as it was, unless the error is UNKNOWN: then the store
  // could not tell whether the write succeeded.
  absl::StatusOr<ChangeResult> Commit(const Change& change, const ChangeOptions& options = {});

  // Serves what the store says was being served. Only the first call does anything, and later calls
  // repeat its result. A change that comes before the first call does this too.
  absl::Status Restore();
  // Restores, and then serves what other members of a fleet have committed. If the current version
  // cannot be loaded, the version before it goes on serving, and the status has a lag.
  absl::Status CatchUp();
  // If Restore failed on damaged files, stores those of `parts` and lets Restore try again. That
  // helps if `parts` has the very bytes that were lost. Returns whether anything was stored.
  bool Repair(const VersionParts& parts);

  // If the current version is plain only because it had no input to be checked on, loads it again
  // and optimises it with a recent request.
  void OptimizeLate();

  // Sets the status's `problem`.
  void ReportProblem(const std::string& problem);

  // Whether a version may have expired since the last change. Any change removes such versions.
  // After returning true, it returns false for a while. Does not block.
  bool IsDueForPruning();
  // Whether this daemon is the one to tidy up after that generation. In a fleet, only its writer
  // is.
  bool IsInChargeOf(int64_t generation) const { return !is_shared_ || generation == last_written_; }

  Pins& pins() const { return *pins_; }

 private:
  // What the last try at a change found out, whether or not it succeeded.
  struct Attempt {
    bool was_serving = false;
    bool sets_problem = false;
  };

  absl::StatusOr<ChangeResult> CommitInTurn(const Change& change, const ChangeOptions& options)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(turn_);
  absl::StatusOr<ChangeResult> Try(const Change& change, const ChangeOptions& options,
                                   Attempt& attempt) ABSL_EXCLUSIVE_LOCKS_REQUIRED(turn_);

  // A swap, and its steps.
  absl::StatusOr<ChangeResult> Swap(const Change& change, const ChangeOptions& options, Plan& plan)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(turn_);
  absl::StatusOr<Residents> Prepare(const Change& change, const ChangeOptions& options, Plan& plan)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(turn_);
  absl::Time RemoveExpired(Manifest& manifest, bool dry_run) const;
  void NoteDigests(const ModelStatus& serving, Manifest& manifest) const;
  absl::Status Write(Plan& plan, std::vector<Event> events, bool& took_effect)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(turn_);
  void Sweep(const Plan& plan) const;

  const std::string& model() const { return parts_.files.model(); }

  const ModelParts parts_;
  Store& store_;
  absl::Clock& clock_;
  const bool is_shared_;     // other daemons commit to the store too
  const bool is_transient_;  // the store ends with the process, and no person can change it

  const std::shared_ptr<Pins> pins_ = std::make_shared<Pins>();
  std::atomic<int64_t> prune_at_ = INT64_MAX;  // in Unix milliseconds

  std::atomic<int64_t> last_written_ = 0;  // a generation
  Turn turn_;
  Restorer restorer_ ABSL_GUARDED_BY(turn_);
  bool is_unsettled_ ABSL_GUARDED_BY(turn_) = false;  // the last write may not be on disk
};

}  // namespace torchd
