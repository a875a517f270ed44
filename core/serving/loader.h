// Brings a version's files into memory: the first half of a swap's Prepare step.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

#include "core/module/module.h"
#include "core/serving/background_pool.h"
#include "core/serving/version.h"
#include "core/store/store.h"

namespace torchd {

inline constexpr std::string_view kTorchScript = "torchscript";

using ModuleLoader =
    std::function<absl::StatusOr<LoadedModule>(std::string_view kind, const ByteSource& file)>;

// Knows the kinds of module that are built in.
absl::StatusOr<LoadedModule> LoadModule(std::string_view kind, const ByteSource& file);

// A version that is not in the store yet.
struct Draft {
  VersionRecord record;  // without a fit, if its checkpoint has yet to be fitted and checked
  std::vector<std::unique_ptr<StagedBlob>> blobs;
};

// Thread-safe. REQUIRES: it outlives the versions that it makes, which it also frees.
class VersionLoader {
 public:
  VersionLoader(Store& store, ModuleLoader load_module, size_t replicas)
      : store_(store), load_module_(std::move(load_module)), replicas_(replicas) {}

  // Completes the draft's record in the result. If `sibling` has the same module, the two share it,
  // and with it the code that LibTorch has already optimised.
  absl::StatusOr<std::shared_ptr<Version>> Load(const Draft& draft,
                                                std::shared_ptr<Traffic> traffic,
                                                const Version* sibling);

  // The weights that came inside a stored version's module.
  absl::StatusOr<StateDict> OwnWeights(std::string_view model, const VersionRecord& record);

  Store& store() { return store_; }

 private:
  // Checks the digest of a file that comes from the store.
  absl::StatusOr<std::unique_ptr<ByteSource>> Open(std::string_view model, const Draft& draft,
                                                   const StoredFile& file);
  absl::StatusOr<LoadedModule> OpenModule(std::string_view model, const Draft& draft);

  Store& store_;
  const ModuleLoader load_module_;
  const size_t replicas_;
  BackgroundPool reaper_{"torchd-reaper", 1};
};

}  // namespace torchd
