// All that a clone takes from an eager module. Internal to core/module.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/base/status.h"
#include "core/module/eager/clone.h"
#include "core/module/state_layout.h"
#include "core/tensor/cloner.h"

namespace torchd {

struct EagerSnapshot {
  struct Part {
    std::string path;
    std::string type;
    std::string first_path;  // differs from `path` if the child is also registered earlier
    bool training = false;
  };

  std::vector<Part> parts;  // each before its children
  std::vector<StateLayout::Entry> state;
};

// Refers to the module's tensors.
EagerSnapshot SnapshotOf(const torch::nn::Module& module);

// Builds a module, gives it clones of the snapshot's tensors and its modes, and finalizes it. May
// throw.
absl::StatusOr<std::shared_ptr<torch::nn::Module>> Restore(const EagerSnapshot& snapshot,
                                                           const ModuleBuilder& build,
                                                           TensorCloner& cloner);

}  // namespace torchd
