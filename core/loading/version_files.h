// Opens the files of one model's versions, whether they are stored or belong to a draft.

#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "absl/synchronization/mutex.h"

#include "core/base/status.h"
#include "core/checkpoint/partial.h"
#include "core/loading/draft.h"
#include "core/module/module.h"
#include "core/tensor/memory_budget.h"

namespace torchd {

// A version's weights as they are stored, and the tensors that its module expects.
struct StoredWeights : FittedDict {
  StateSpec spec;
};

// Every stored file is checked against its digest as it is opened; a mismatch is DATA_LOSS.
// Thread-safe.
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
      : model_(std::move(model)), store_(store), budget_(budget) {}

  const std::string& model() const { return model_; }
  Store& store() const { return store_; }
  MemoryBudget& budget() const { return budget_; }

  // The stored manifest. For one of format 1, the policy is read from the current version's config.
  absl::StatusOr<Manifest> ReadManifest() const;
  absl::StatusOr<VersionRecord> ReadRecord(int64_t number) const {
    return store_.ReadVersion(model_, number);
  }
  // A draft that equals a stored version. For version 0, an empty draft.
  absl::StatusOr<Draft> DraftFrom(int64_t number) const;
  void SetModuleOrigin(ModuleOrigin origin);

  absl::StatusOr<std::unique_ptr<ByteSource>> Open(const Draft& draft,
                                                   const StoredFile& file) const;
  absl::StatusOr<ModelConfig> OpenConfig(const Draft& draft) const;

  // Loads the module, with the weights that are inside its file.
  absl::StatusOr<LoadedModule> OpenModule(const Draft& draft, const std::string& device) const;
  // The same, for a module that will be read and not run.
  absl::StatusOr<LoadedModule> OpenModuleToRead(const Draft& draft) const;

  // Reads no tensor yet. Fits the weights to the module, unless the draft has a fit already.
  // `module` is the draft's, or null if that is not in memory.
  absl::StatusOr<StoredWeights> OpenWeights(const Draft& draft, const Module* module) const;

 private:
  // Refuses weights that were trained for a different architecture or settings than the module's.
  absl::Status CheckComputation(const Draft& draft) const;

  const std::string model_;
  Store& store_;
  MemoryBudget& budget_;
  mutable absl::Mutex mutex_;
  ModuleOrigin origin_ ABSL_GUARDED_BY(mutex_);
};

// The config's `checkpoint` options, with those that the draft's push adds.
FitOptions FitOptionsOf(const ModelConfig& config, const Draft& draft);

// The memory that loading a module's file is expected to take.
uint64_t UnpackedSize(const ByteSource& file);

}  // namespace torchd
