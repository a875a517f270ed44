// A model: a name, its versions, and the parts that route to them and change them.

#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"

#include "core/base/status.h"
#include "core/serving/committer.h"
#include "core/serving/housekeeper.h"
#include "core/serving/trial_judge.h"

namespace torchd {

// Things that an operator should know, each of which is logged when it first appears. Thread-safe.
class Notices {
 public:
  explicit Notices(std::string log_prefix) : log_prefix_(std::move(log_prefix)) {}

  std::vector<std::string> Get() const;
  void Set(const std::vector<std::string>& notices);

 private:
  const std::string log_prefix_;
  mutable absl::Mutex mutex_;
  std::vector<std::string> notices_ ABSL_GUARDED_BY(mutex_);
};

// Thread-safe. Methods that change the model block, and belong on a background thread. RouteFor,
// status and traffic never wait for a change.
class Model {
 public:
  // `state` is kLoading or kAbsent.
  Model(std::shared_ptr<Traffic> traffic, Store& store, VersionHost& host, EventFeed& events,
        ModelState state);

  const std::string& name() const { return traffic_->model; }
  const Traffic& traffic() const { return *traffic_; }
  std::shared_ptr<const ModelStatus> status() const { return router_.status(); }
  const VersionFiles& files() const { return files_; }
  VersionFiles& files() { return files_; }
  Committer& committer() { return committer_; }
  TrialJudge& judge() { return judge_; }
  Housekeeper& housekeeper() { return housekeeper_; }
  const Housekeeper& housekeeper() const { return housekeeper_; }

  absl::StatusOr<Route> RouteFor(const PredictRequest& request) const;
  // Version 0 is the current version. While `pin` is held, retention does not remove the version.
  absl::StatusOr<VersionRecord> Record(int64_t number, Pins::Pin* pin = nullptr) const;
  absl::Status ForModel(const absl::Status& status) const {
    return torchd::ForModel(name(), status);
  }

  absl::StatusOr<ChangeResult> Commit(const Change& change, const ChangeOptions& options = {}) {
    return committer_.Commit(change, options);
  }
  // Commits changes::Rollback, and drops the warm versions if that is the only way to have room.
  absl::StatusOr<ChangeResult> Rollback(const ChangeOptions& options);
  // Whether it is time for Committer::OptimizeLate. True once for each change. Does not block.
  bool IsDueForOptimizing();
  // Serves what was being served. If that version is damaged, goes back to the last intact one.
  absl::Status Restore();

  // Settings in the model's folder that have no effect.
  Notices folder_notes;
  // Checkpoints that are newer than the one in use and were not taken, each with the reason.
  Notices passed_over;

 private:
  const std::shared_ptr<Traffic> traffic_;
  VersionFiles files_;
  Router router_;
  const ResidentSet resident_set_;
  Committer committer_;
  TrialJudge judge_;
  Housekeeper housekeeper_;
  std::atomic<int64_t> optimized_generation_ = 0;
};

}  // namespace torchd
