// LibTorch's runner of a package's library. Internal to core/module/aoti.
#pragma once

#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "torch/csrc/inductor/aoti_runner/model_container_runner.h"

#include "core/module/aoti/package.h"

namespace torchd {

// AOTInductor's runtime leaks a handle for each constant that it borrows. This class frees the
// handles after the runtime is destroyed, so it must be the runner's first base class.
class LentConstants {
 public:
  using Constants = std::unordered_map<std::string, at::Tensor>;

  LentConstants(const LentConstants&) = delete;
  LentConstants& operator=(const LentConstants&) = delete;

 protected:
  explicit LentConstants(const Constants& constants = {});
  ~LentConstants();

  Constants& views() { return views_; }
  void Adopt(AtenTensorHandle handle);

 private:
  // Non-owning views: the runtime asks for writable pointers, which would trigger copy-on-write.
  Constants views_;
  std::vector<std::pair<at::Tensor, AtenTensorHandle>> handles_;
};

// The constructors may throw. REQUIRES: `package` outlives it.
class PackageRunner final : public LentConstants, public torch::inductor::AOTIModelContainerRunner {
 public:
  // Runs with a copy of the package's own constants.
  PackageRunner(const Package& package, c10::Device device);

  // Borrows `constants`, keyed by their names in the code. REQUIRES: their memory does not move.
  PackageRunner(const Package& package, c10::Device device, const Constants& constants);
};

}  // namespace torchd
