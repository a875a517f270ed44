// Opens the files of one model's versions, whether they are stored or belong to a draft.

#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "absl/synchronization/mutex.h"

#include "core/adapter/adapter.h"
#include "core/base/status.h"
#include "core/checkpoint/partial.h"
#include "core/loading/draft.h"
#include "core/loading/own_weights.h"
#include "core/models/descriptions.h"
#include "core/module/module.h"
#include "core/tensor/memory_budget.h"

namespace torchd {

// A version's weights as they are stored, and the tensors that its module expects.
struct StoredWeights : FittedDict {
  StateSpec spec;
};

// Damage to a stored file is DATA_LOSS. Thread-safe.
class VersionFiles {
 public:
  // A module's export settings, read from the model's folder. Fills in `exported_from` for records
  // that were made before the folder had those settings.
  struct ModuleOrigin {
    std::string module;  // the module's digest
    std::map<std::string, std::string> settings;
    bool overrides_record = false;  // even if the record has settings of its own
  };

  VersionFiles(std::string model, Store& store, MemoryBudget& budget)
      : model_(std::move(model)), store_(store), stored_(model_, store), budget_(budget) {}

  const std::string& model() const { return model_; }
  Store& store() const { return store_; }
  const StoredFiles& stored() const { return stored_; }
  MemoryBudget& budget() const { return budget_; }
  // The name under which the model's versions share equal buffers; see SharingGroups.
  std::string sharing_group() const { return "model " + model_; }

  // The stored manifest. For one of format 1, the policy is read from the current version's config.
  absl::StatusOr<Manifest> ReadManifest() const;
  absl::StatusOr<VersionRecord> ReadRecord(int64_t number) const {
    return store_.ReadVersion(model_, number);
  }
  // A draft that equals a stored version. For version 0, an empty draft.
  absl::StatusOr<Draft> DraftFrom(int64_t number) const;
  void SetModuleOrigin(ModuleOrigin origin);

  // `record`, with the SHA-256 of its checkpoint if a partial push left that out. It stays out if
  // it is not known yet and not `may_read`, or if the file cannot be read.
  VersionRecord WithSha256(VersionRecord record, const Manifest& manifest, bool may_read) const;

  // Checks the whole file first, for readers that cannot report damage.
  absl::StatusOr<SharedBytes> Open(const Draft& draft, const StoredFile& file) const;
  absl::StatusOr<ModelConfig> OpenConfig(const Draft& draft) const;

  // Loads the module, with the weights that are inside its file.
  absl::StatusOr<LoadedModule> OpenModule(const Draft& draft, const std::string& device) const;
  // The same, for a module that will be read and not run.
  absl::StatusOr<LoadedModule> OpenModuleToRead(const Draft& draft) const;

  // Leaves out any adapter, and reads no tensor yet. Fits the weights to the module, unless the
  // draft has a fit already. `module` is the draft's, or null if that is not in memory.
  absl::StatusOr<StoredWeights> OpenWeights(const Draft& draft, const Module* module) const;

  // The same for a draft that has no checkpoint, and whose module has just been loaded.
  absl::StatusOr<StoredWeights> OpenOwnWeights(const Draft& draft,
                                               const LoadedModule& loaded) const;
  // Whether OpenWeights can give the module's own weights without loading it.
  bool KnowsOwnWeights(const VersionRecord& record) const;

  // REQUIRES: the draft has an adapter.
  absl::StatusOr<Contents> OpenAdapterDict(const Draft& draft) const;
  absl::StatusOr<Adapter> OpenAdapter(const Draft& draft, const StateSpec& spec,
                                      const FitOptions& options) const;

  // The weights that the draft answers with: `stored`, with the module's names and dtypes, and with
  // any adapter merged in.
  absl::StatusOr<Contents> Merged(const Draft& draft, const StoredWeights& stored) const;

  // The settings of `record`'s module, which is stored or is among the draft's blobs.
  absl::StatusOr<DescribedModule> Described(const Draft& draft, const VersionRecord& record) const;

 private:
  // Refuses weights that were trained for a different architecture or settings than the module's.
  absl::Status CheckComputation(const Draft& draft) const;
  std::shared_ptr<const OwnWeights> FindOwnWeights(const VersionRecord& record) const;

  const std::string model_;
  Store& store_;
  const StoredFiles stored_;
  MemoryBudget& budget_;
  mutable absl::Mutex mutex_;
  ModuleOrigin origin_ ABSL_GUARDED_BY(mutex_);
  // Of the module that was last opened for its own weights, with its SHA-256.
  mutable std::pair<std::string, std::shared_ptr<const OwnWeights>> own_weights_
      ABSL_GUARDED_BY(mutex_);
};

// The config's `checkpoint` options, with those that the draft's push adds.
FitOptions FitOptionsOf(const ModelConfig& config, const Draft& draft);

// The memory that loading a module's file is expected to take.
uint64_t UnpackedSize(const ByteSource& file);

}  // namespace torchd
