// A model: its versions, which of them answer, and every change to that.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"

#include "core/loading/loader.h"
#include "core/rollout/retention.h"
#include "core/rollout/split.h"
#include "core/serving/change.h"
#include "core/serving/events.h"
#include "core/serving/model_source.h"
#include "core/serving/model_status.h"
#include "core/serving/turn.h"

namespace torchd {

struct Route {
  std::shared_ptr<Version> version;
  std::shared_ptr<Shadow> shadow;  // null if the request is not to be copied
};

enum class Novelty : uint8_t { kNew, kRefused, kOld };

// Of a checkpoint that the current version's `source` offers.
Novelty NoveltyOf(const Followed& offered, const ModelStatus& status);

// Thread-safe. Changes block, run one at a time, and belong on a background thread; one that fails
// leaves everything as it was. RouteFor, status and traffic never wait for a change.
class Model {
 public:
  // `state` is kLoading or kAbsent.
  Model(std::shared_ptr<Traffic> traffic, VersionLoader& loader, EventFeed& events,
        ModelState state);

  const std::string& name() const { return traffic_->model; }
  const Traffic& traffic() const { return *traffic_; }
  std::shared_ptr<const ModelStatus> status() const;
  VersionLoader& loader() const { return loader_; }

  absl::StatusOr<Route> RouteFor(const PredictRequest& request) const;

  // 0 asks for the current version. While `pin` is held, retention leaves that version alone.
  absl::StatusOr<VersionRecord> Record(int64_t number, Pins::Pin* pin = nullptr) const;

  // `status` with the model's name before its message.
  absl::Status ForModel(const absl::Status& status) const;

  // Sets the status's `problem`, until the folder is next read.
  void ReportProblem(const std::string& problem);

  // What the model's folder asks for in vain. New notes are logged.
  std::vector<std::string> folder_notes() const;
  void SetFolderNotes(const std::vector<std::string>& notes);

  // Checkpoints that are newer than the one that was taken, and are not in use, each with why.
  std::vector<std::string> passed_over() const;
  void SetPassedOver(const std::vector<std::string>& checkpoints);

  // recovery.cc

  // Serves what the store says was being served, if anything, or else the last activated version
  // that is intact. A change that comes first does the first part of this.
  absl::Status Restore();

  // following.cc

  // Serves what other daemons have committed to a shared store. If the current version cannot be
  // loaded, the one before goes on serving, and the status has a lag.
  absl::Status Follow();

  // followed_checkpoints.cc

  // Makes it the next version, unless it is no longer new. OK also once a refusal has been noted.
  // Taking one that is not the source's newest leaves the newest's refusal standing.
  absl::Status TakeFollowed(const Followed& offered, std::span<const ModelFile> checkpoint,
                            const absl::StatusOr<std::string>& description, bool is_newest);

  // For when the refused checkpoint is gone. Does nothing if more has happened since `seen`.
  absl::Status ForgetRefusal(const Followed& seen);

  // folder_changes.cc

  // Whether Sync would pass the folder over. `asked` is for Load.
  bool IgnoresFolder(const Manifest& manifest, const absl::StatusOr<FolderContents>& source,
                     bool asked = false) const;

  // Takes in what changed in the model's folder, or records why the folder could not be read. Does
  // nothing to an unloaded model, nor to a deleted one unless its module has changed.
  absl::Status Sync(const absl::StatusOr<FolderContents>& source);

  // Loads the model, with its folder's changes, and `config` in place of the folder's. Either may
  // be null. Unlike Sync, it tries files again that were refused before.
  absl::StatusOr<ChangeResult> Load(const absl::StatusOr<FolderContents>* source,
                                    const ModelConfig* config, const ChangeOptions& options);
  absl::StatusOr<ChangeResult> Unload(const ChangeOptions& options);

  // Removes every version. Their numbers are not used again. `folder_module` is the digest of the
  // module that is in the model's folder now, if that can be read; empty if there is no folder.
  absl::StatusOr<ChangeResult> Delete(const std::optional<std::string>& folder_module,
                                      const ChangeOptions& options);

  // Says that the model has no folder, so that any which appears brings a deleted model back. With
  // a transient store, that deletes it.
  absl::Status ForgetFolder();

  // pushes.cc

  absl::StatusOr<ChangeResult> Push(std::span<const ModelFile> checkpoint, const PushOptions& push,
                                    const ChangeOptions& options);

  // As Push, but the version takes nothing from an earlier one, and there need be none.
  absl::StatusOr<ChangeResult> Create(const FolderContents& source, const PushOptions& push,
                                      const ChangeOptions& options);

  // rollout.cc

  absl::StatusOr<ChangeResult> Activate(int64_t number, const ChangeOptions& options);
  absl::StatusOr<ChangeResult> Rollback(const ChangeOptions& options);

  // Ends a hold, and activates the newest version that it staged.
  absl::StatusOr<ChangeResult> Resume(const ChangeOptions& options);

  // Version 0 removes the label, and 0 percent ends the canary or the shadow.
  absl::StatusOr<ChangeResult> Label(const std::string& label, int64_t number,
                                     const ChangeOptions& options);
  absl::StatusOr<ChangeResult> SetCanary(const Share& share, const ChangeOptions& options);
  absl::StatusOr<ChangeResult> SetShadow(const Share& share, const ChangeOptions& options);

  // Whether a version may have expired since the last change. True once for each call of Prune.
  bool IsDueForPruning();
  void Prune();

  // auto_rollback.cc

  // Judges the suspects of the version's trial, and takes its traffic away if it has failed.
  void Judge(Version& version);

 private:
  // What a change wants to be true afterwards.
  struct Plan {
    Manifest manifest;
    Manifest base;  // what it is a change to
    std::optional<Draft> draft;
    std::optional<int64_t> subject;  // the version to report, if not the new or the current one
    std::string reason;              // for a change that nobody asked for
    bool is_rollback = false;        // so nothing is checked, and no trial starts
    bool reconfigures = false;       // so the draft is a stored version, with another config
    bool reads_folder = false;       // so its outcome is the model's `problem`
    std::vector<std::string> notes;
  };

  // What a try at a change has found out, whether or not it succeeded.
  struct Attempt {
    bool was_serving = false;
    bool reads_folder = false;
    bool lost_race = false;  // another daemon committed first, or an urgent change came between
  };

  struct Action {
    std::string_view name;
    bool is_swap = true;     // for the metrics
    std::string upload;      // the digest of what came with it
    std::string arguments;   // what else a retry must repeat
    bool is_urgent = false;  // it is the way back, so a change that hangs cannot hold it up
  };

  bool is_shared() const { return loader_.store().kind() == StoreKind::kShared; }
  bool is_transient() const { return loader_.store().kind() == StoreKind::kTransient; }

  void NoteFolderDescription(const FolderContents& source);
  bool OffersEarlierVersion(const FolderContents& source, const Manifest& manifest) const;

  // The store's, with its policy if format 1 kept that in a config.
  absl::StatusOr<Manifest> ReadManifest() const;

  // What each kind of change wants.
  absl::Status RequireVersions(const Manifest& manifest) const;
  absl::StatusOr<Draft> DraftFrom(int64_t base) const;
  absl::Status PlanFromSource(const FolderContents* source, const ModelConfig* config,
                              Plan& plan) const;
  absl::Status RefitIfNeeded(const VersionRecord& base, Draft& draft) const;
  absl::Status CarryStagedConfig(Draft& draft, Plan& plan) const;
  absl::Status MergeOver(int64_t base, Draft& draft) const;
  absl::Status PlanRollback(Plan& plan) const;
  absl::StatusOr<std::vector<std::shared_ptr<Version>>> BaselinesFor(Version& version) const;
  void Withdraw(const Version& version, const std::string& verdict, int64_t fallback);
  absl::StatusOr<ChangeResult> ChangeShare(std::string_view action, Share Manifest::* which,
                                           const Share& share, const ChangeOptions& options);

  // numbered_folders.cc. Each folder becomes its version in a change of its own, and then the
  // folder's ordinary change says which of them answer.
  struct Taken {
    absl::Status newest;  // what became of the folder that is to be current
    std::string problem;  // with the first that failed
  };
  Taken TakeFolders(const FolderContents& source, std::string_view action,
                    const ChangeOptions& options);
  absl::Status PlanFolder(const FolderContents& source, const NumberedModule& folder,
                          Plan& plan) const;
  absl::Status PlanReconfiguration(int64_t number, const FolderContents& source, Plan& plan) const;
  absl::Status FollowFolders(const FolderContents& source, bool takes_config, Plan& plan) const;

  // recovery.cc. The first needs the turn.
  absl::Status RestoreOnce();
  absl::Status FallBack(const absl::Status& damage);
  void MendFrom(const FolderContents& source);

  // following.cc. These need the turn.
  absl::Status CatchUp(const Manifest& stored, bool is_urgent = false);
  bool WasRolledBack(int64_t number) const;
  void NoteLag(int64_t generation, const absl::Status& failure);
  // Gives `next` the state and the versions that its manifest calls for. Only the current one must
  // load, and none is checked again.
  absl::Status PrepareManifest(const ModelStatus& before, ModelStatus& next) const;

  // swap.cc: how it comes true. All but Change need the turn.
  absl::StatusOr<ChangeResult> Change(const Action& action, const ChangeOptions& options,
                                      absl::FunctionRef<absl::Status(Plan&)> decide);
  absl::StatusOr<ChangeResult> TryChange(const Action& action, const ChangeOptions& options,
                                         absl::FunctionRef<absl::Status(Plan&)> decide,
                                         Attempt& attempt);

  void EndTurn();
  absl::StatusOr<ChangeResult> Swap(const Action& action, const ChangeOptions& options, Plan plan,
                                    Attempt& attempt);
  absl::Status Write(const Plan& plan, std::vector<Event> events, bool& took_effect);
  void Publish(ModelStatus next);
  void SetProblem(const absl::Status& problem);

  // prepare.cc: a swap's first step.
  absl::StatusOr<std::shared_ptr<Version>> PrepareVersions(Plan& plan, const ChangeOptions& options,
                                                           ModelStatus& next) const;
  absl::Status Check(const Version& version, const Version* current, const Policy& policy) const;
  absl::StatusOr<std::shared_ptr<Version>> Prepare(const Draft& draft,
                                                   const Version* current) const;
  absl::StatusOr<std::shared_ptr<Version>> PrepareStored(int64_t number,
                                                         const Version* current) const;
  absl::StatusOr<std::shared_ptr<Version>> PrepareDraft(Plan& plan,
                                                        const ChangeOptions& options) const;
  absl::Status PrepareRouting(Plan& plan, const std::shared_ptr<Version>& created,
                              ModelStatus& next) const;
  absl::Time PrepareRemovals(Manifest& manifest) const;
  void PrepareTrial(Plan& plan) const;

  VersionLoader& loader_;
  EventFeed& events_;
  const std::shared_ptr<Traffic> traffic_;
  const std::shared_ptr<Pins> pins_ = std::make_shared<Pins>();
  mutable EvenSplit canary_split_;
  std::atomic<int64_t> prune_at_ = INT64_MAX;  // in Unix milliseconds
  Turn turn_;
  std::optional<absl::Status> restored_;  // guarded by the turn
  bool is_unsettled_ = false;             // likewise: the last commit may not be on disk
  mutable absl::Mutex status_mutex_;      // held only to copy or replace the pointer
  std::shared_ptr<const ModelStatus> status_ ABSL_GUARDED_BY(status_mutex_);
  mutable absl::Mutex notes_mutex_;
  std::vector<std::string> folder_notes_ ABSL_GUARDED_BY(notes_mutex_);
  std::vector<std::string> passed_over_ ABSL_GUARDED_BY(notes_mutex_);
  // What the model's folder says about its module, which the module's first version may not know.
  struct {
    std::string module;  // its digest
    std::map<std::string, std::string> settings;
    absl::Time open_until = absl::InfinitePast();  // up to when other settings replace these
    bool replaces_record = false;                  // even one that has settings of its own
  } folder_description_ ABSL_GUARDED_BY(notes_mutex_);
};

}  // namespace torchd
