// A version's weights before any adapter, each with an identity by which versions can share it.
#pragma once

#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"

#include "core/format/shards.h"
#include "core/loading/version_files.h"
#include "core/version/version.h"

namespace torchd {

struct BaseWeights {
  // The tensors of `fitted`. Hands over those that are loaded, so that they can be freed.
  std::vector<WeightSource> TakeSources();

  StoredWeights stored;
  Contents fitted;  // with the module's names and dtypes; an adapter may change it

  // By a tensor's data. A tensor that an adapter has changed is not in these.
  absl::flat_hash_map<SharedBytes, std::string> identities;
  absl::flat_hash_map<SharedBytes, at::Tensor> loaded;
};

// `own` is the draft's module if that has just been loaded for its weights, and otherwise empty.
// REQUIRES: `version` has its module and config.
absl::StatusOr<BaseWeights> OpenBaseWeights(const VersionFiles& files, const Draft& draft,
                                            const Version& version, LoadedModule own);

// The tensors of one file of a checkpoint, which may be a shard. Reads none of them.
absl::StatusOr<BaseWeights> OpenOneFile(const NamedBytes& file, const StateSpec& spec,
                                        FitOptions options);

}  // namespace torchd
