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
  PackageRunner(const Package& package, c10::Device device)
      : AOTIModelContainerRunner(package.library(), 1, device.str(),
                                 package.library().parent_path(), /*run_single_threaded=*/false) {}

  // With these, by their names in the code. REQUIRES: `constants` outlive it.
  PackageRunner(const Package& package, c10::Device device, Constants& constants)
      : AOTIModelContainerRunner(package.library(), 1, device.str(),
                                 package.library().parent_path(), constants) {}
};

}  // namespace torchd
