// LibTorch's runner of a package's library. Internal to core/module/aoti.
#pragma once

#include <string>
#include <unordered_map>

#include "torch/csrc/inductor/aoti_runner/model_container_runner.h"

#include "core/module/aoti/package.h"

namespace torchd {

// The constructors may throw. REQUIRES: `package` outlives it.
class PackageRunner final : public torch::inductor::AOTIModelContainerRunner {
 public:
  using Constants = std::unordered_map<std::string, at::Tensor>;

  // With a copy of the package's own constants.
  PackageRunner(const Package& package, c10::Device device);

  // With these, by their names in the code. `folds` says that the package derives more from them.
  PackageRunner(const Package& package, c10::Device device, Constants constants, bool folds);

 private:
  Constants constants_;
};

// A tensor on the same memory that does not keep it alive. The runtime asks for writable pointers,
// which would make a shared storage copy itself.
at::Tensor UnownedView(const at::Tensor& tensor);

}  // namespace torchd
