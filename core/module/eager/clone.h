// Deep clones of eager modules. Public; see docs/library.md.
#pragma once

#include <functional>
#include <memory>

#include "absl/status/statusor.h"

namespace torch::nn {
class Module;
}

namespace torchd {

// A module derives from this too, to mend members that it computes from its tensors or children.
class CloneFinalizer {
 public:
  virtual ~CloneFinalizer() = default;

  // Runs once on each clone, after its children's, when every tensor has its values. A clone of
  // this clone is finalized too, so running twice should change nothing.
  virtual void FinalizeClone() = 0;
};

using ModuleBuilder = std::function<std::shared_ptr<torch::nn::Module>()>;

// C++ cannot find a class's members, so a clone starts as what `build` makes: a new module with the
// structure of `source`, whose parameters are not initialised. It then gets the tensors of
// `source`, copied when either side first writes, and its modes. REQUIRES: no other thread uses
// `source`.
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
