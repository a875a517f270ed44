// Deep clones of eager modules. Public; see docs/reference/library.md.
#pragma once

#include <functional>
#include <memory>

#include "absl/status/statusor.h"

namespace torch::nn {
class Module;
}

namespace torchd {

// Derive from this to recompute members that depend on the module's tensors or children.
class CloneFinalizer {
 public:
  virtual ~CloneFinalizer() = default;

  // Runs once on each clone, children first, after every tensor has its values. Must be idempotent,
  // because a clone of this clone is finalized again.
  virtual void FinalizeClone() = 0;
};

using ModuleBuilder = std::function<std::shared_ptr<torch::nn::Module>()>;

// C++ cannot enumerate a class's members, so `build` must return a new module with the structure of
// `source`. Its parameters are not initialised; it gets copy-on-write clones of the tensors of
// `source`, and the same train or eval modes. REQUIRES: no other thread uses `source`.
absl::StatusOr<std::shared_ptr<torch::nn::Module>> CloneModule(const torch::nn::Module& source,
                                                               const ModuleBuilder& build);

// The same, for a class that is built from `arguments`.
template <typename Class, typename... Arguments>
absl::StatusOr<std::shared_ptr<Class>> CloneModuleAs(const Class& source,
                                                     const Arguments&... arguments) {
  const auto clone = CloneModule(source, [&] { return std::make_shared<Class>(arguments...); });
  if (!clone.ok()) return clone.status();
  return std::dynamic_pointer_cast<Class>(*clone);
}

}  // namespace torchd
