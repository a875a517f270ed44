// A model: its versions, which of them answer, and every change to that.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"

#include "core/serving/loader.h"
#include "core/serving/model_source.h"
#include "core/serving/version.h"
#include "core/store/store.h"

namespace torchd {

enum class ModelState : uint8_t { kLoading, kServing, kFailed, kUnloaded };

// An immutable picture of a model. Holding one keeps its versions in memory.
struct ModelStatus {
  ModelState state = ModelState::kLoading;
  std::string problem;  // why it failed to load, or why its folder's files are not in use
  Manifest manifest;
  std::vector<std::shared_ptr<Version>> resident;  // the current version, then the warm ones

  std::shared_ptr<Version> Resident(int64_t number) const;
  absl::Status WhyNotServing() const;
  const Version* current() const { return resident.empty() ? nullptr : resident[0].get(); }
};

struct ChangeOptions {
  std::string request_id;             // a retry with the same one gets the first answer
  std::optional<int64_t> if_current;  // ABORTED unless this version is current

  // Asked while the change waits for its turn. One that nobody waits for any more must not run
  // later.
  std::function<bool()> abandoned;
};

struct ChangeResult {
  int64_t version = 0;   // the one that was made or activated
  int64_t previous = 0;  // the one that was current before
  bool staged = false;   // stored, but kept from traffic by a hold
  bool replayed = false;
  std::vector<std::string> notes;
};

struct VersionFile {
  VersionRecord record;
  std::string name;
  std::string sha256;  // empty if the file is written as it is read
  std::unique_ptr<ByteSource> bytes;
};

struct ModuleReport {
  VersionRecord record;
  Inspection inspection;
  std::vector<TensorSpec> tensors;
  std::map<std::string, std::string> kinds;  // by tensor
};

// Thread-safe. Changes block, run one at a time, and belong on a background thread; one that fails
// leaves everything as it was. Pick, status and traffic never wait for a change.
class Model {
 public:
  Model(std::string name, VersionLoader& loader, std::shared_ptr<ModelObserver> observer);

  const std::string& name() const { return traffic_->model; }
  const Traffic& traffic() const { return *traffic_; }
  std::shared_ptr<const ModelStatus> status() const;

  // The version that answers a request; 0 asks for the current one.
  absl::StatusOr<std::shared_ptr<Version>> Pick(int64_t number) const;

  // Serves what the store says was being served, if anything. A change that comes first does this.
  absl::Status Restore();

  // Takes in what changed in the model's folder, or records why the folder could not be read. Does
  // nothing to an unloaded model.
  absl::Status Sync(const absl::StatusOr<ModelSource>& source);

  // Loads the model, with its folder's changes, and `config` in place of the folder's. Either may
  // be null. Unlike Sync, it tries files again that were refused before.
  absl::StatusOr<ChangeResult> Load(const absl::StatusOr<ModelSource>* source,
                                    const ModelConfig* config, const ChangeOptions& options);
  absl::StatusOr<ChangeResult> Unload(const ChangeOptions& options);

  // `automatic` marks a trainer's push, which a hold only stages.
  absl::StatusOr<ChangeResult> Push(std::unique_ptr<StagedBlob> checkpoint, bool automatic,
                                    const ChangeOptions& options);
  absl::StatusOr<ChangeResult> Activate(int64_t number, const ChangeOptions& options);
  absl::StatusOr<ChangeResult> Rollback(const ChangeOptions& options);

  // Ends a hold, and activates the newest version that it staged.
  absl::StatusOr<ChangeResult> Resume(const ChangeOptions& options);

  // 0 asks for the current version.
  absl::StatusOr<VersionRecord> Record(int64_t number) const;
  absl::StatusOr<VersionFile> OpenStateDict(int64_t number) const;
  absl::StatusOr<VersionFile> ExportModule(int64_t number) const;
  absl::StatusOr<ModuleReport> InspectModule(int64_t number) const;

 private:
  // What a change wants to be true afterwards.
  struct Plan {
    Manifest manifest;
    std::optional<Draft> draft;
    bool check_answers = true;
    bool reads_folder = false;  // so its outcome is the model's `problem`
    std::vector<std::string> notes;
  };

  // changes.cc: what each kind of change wants.
  absl::Status RequireVersions(const Manifest& manifest) const;
  absl::StatusOr<Draft> DraftFrom(int64_t base) const;
  absl::Status PlanFromSource(const ModelSource* source, const ModelConfig* config,
                              Plan& plan) const;
  absl::Status CarryStagedConfig(Draft& draft, Plan& plan) const;
  absl::Status DropStaleStaged(int64_t rolled_back, Plan& plan) const;

  // swap.cc: how it comes true. All but Change and TakeTurn need the turn.
  absl::StatusOr<ChangeResult> Change(std::string_view action, const ChangeOptions& options,
                                      absl::FunctionRef<absl::Status(Plan&)> decide);
  bool TakeTurn(const std::function<bool()>& abandoned);
  void EndTurn();
  absl::Status RestoreOnce();
  absl::StatusOr<ChangeResult> Swap(std::string_view action, const std::string& request_id,
                                    Plan plan);
  absl::StatusOr<std::shared_ptr<Version>> Prepare(const Draft& draft,
                                                   const Version* current) const;
  absl::StatusOr<std::shared_ptr<Version>> PrepareStored(int64_t number,
                                                         const Version* current) const;
  absl::StatusOr<std::vector<std::shared_ptr<Version>>> PrepareRouting(
      Plan& plan, const std::shared_ptr<Version>& created) const;
  void Publish(ModelStatus next);
  void SetProblem(const absl::Status& problem);

  absl::Status ForModel(const absl::Status& status) const;

  VersionLoader& loader_;
  const std::shared_ptr<Traffic> traffic_;
  absl::Mutex turn_mutex_;
  bool turn_is_free_ ABSL_GUARDED_BY(turn_mutex_) = true;
  std::optional<absl::Status> restored_;  // guarded by the turn
  mutable absl::Mutex status_mutex_;      // held only to copy or replace the pointer
  std::shared_ptr<const ModelStatus> status_ ABSL_GUARDED_BY(status_mutex_);
};

}  // namespace torchd
