// Brings a version's files into memory: the first half of a swap's Prepare step.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

#include "core/checkpoint/partial.h"
#include "core/loading/crashes.h"
#include "core/module/module.h"
#include "core/serving/census.h"
#include "core/store/store.h"
#include "core/tensor/background_pool.h"
#include "core/version/version.h"

namespace torchd {

// The kinds of module, as the store and the wire name them.
inline constexpr std::string_view kTorchScript = "torchscript";
inline constexpr std::string_view kEager = "eager";
inline constexpr std::string_view kAotInductor = "aotinductor";

absl::StatusOr<LoadedModule> LoadModule(std::string_view kind, const ByteSource& file,
                                        c10::Device device);

// A version that may not be in the store yet.
struct Draft {
  VersionRecord record;  // without a fit, if its checkpoint has yet to be fitted
  std::vector<std::shared_ptr<StagedBlob>> blobs;
  bool has_new_weights = false;  // so their values have yet to be checked
  bool has_new_module = false;   // likewise its own weights, and its hazards
  bool keeps_weights = false;    // its new module has the weights that served before
  std::optional<VersionRecord>
      made_for;             // whose module its weights belong to, if that is not its own
  StatedRules stated;       // by its config, if that is new
  FitOptions asked;         // what its push adds to the config's options
  std::string description;  // from the folder of its new weights; see CheckDescription
  bool is_stored = false;   // as it is, so it must run as its record says
};

// A version's weights as they are stored, and the module's view of them.
struct StoredWeights : FittedDict {
  StateSpec spec;
};

// Thread-safe. REQUIRES: it outlives the versions that it makes, which it also frees.
class VersionLoader {
 public:
  struct Options {
    size_t workers = 1;
    size_t spare_workers = 0;  // whose replicas are cloned when they are first needed
    MemoryBudget::Options memory;
    absl::Duration max_check_time;       // see Version
    absl::Duration max_run_time;         // for a config that sets none
    std::filesystem::path crash_folder;  // see Crashes
  };

  VersionLoader(Store& store, Options options);

  // Completes the draft's record in the result. If `sibling` has the same module, the two share it,
  // and with it the code that LibTorch has already optimised.
  absl::StatusOr<std::shared_ptr<Version>> Load(const Draft& draft,
                                                std::shared_ptr<Traffic> traffic,
                                                const Version* sibling);

  // A version's module, loaded anew, with the weights that came inside it.
  absl::StatusOr<LoadedModule> Reload(std::string_view model, const Draft& draft);

  // A TorchScript file with a stored version's weights inside.
  absl::StatusOr<std::string> Export(std::string_view model, const VersionRecord& record);

  absl::StatusOr<ModelConfig> OpenConfig(std::string_view model, const Draft& draft);

  // Fits them if the draft has no fit. `module` is the draft's, or null if that is not in memory.
  absl::StatusOr<StoredWeights> OpenWeights(std::string_view model, const Draft& draft,
                                            const Module* module);

  Store& store() const { return store_; }
  MemoryBudget& budget() { return budget_; }
  const Crashes& crashes() const { return crashes_; }
  Census& census() { return census_; }
  const Census& census() const { return census_; }

 private:
  // Checks the digest of a file that comes from the store.
  absl::StatusOr<std::unique_ptr<ByteSource>> Open(std::string_view model, const Draft& draft,
                                                   const StoredFile& file);
  // Refuses weights that belong to another computation than the draft's module.
  absl::Status CheckComputation(std::string_view model, const Draft& draft);
  absl::StatusOr<LoadedModule> OpenModule(std::string_view model, const Draft& draft,
                                          const std::string& device);
  // Reserves the memory, unless the caller `has_room`.
  absl::StatusOr<StateDict> ReadWeights(std::string_view model, const Draft& draft,
                                        Version& version, bool has_room = false);

  Store& store_;

  const Options options_;
  const Crashes crashes_;
  MemoryBudget budget_;
  Census census_;
  BackgroundPool reaper_{"torchd-reaper", 1};
};

}  // namespace torchd
