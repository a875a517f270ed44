// LibTorch's runner of a package's library. Internal to core/module/aoti.
#pragma once

#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "torch/csrc/inductor/aoti_runner/model_container_runner.h"

#include "core/module/aoti/package.h"

namespace torchd {

// The runtime makes a handle for each constant that it is lent, and never frees it. This does, once
// the runtime is gone, which is why it is a base class.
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
  // Unowned: the runtime asks for writable pointers, which would make a shared storage copy itself.
  Constants views_;
  std::vector<std::pair<at::Tensor, AtenTensorHandle>> handles_;
};

// The constructors may throw. REQUIRES: `package` outlives it.
class PackageRunner final : public LentConstants, public torch::inductor::AOTIModelContainerRunner {
 public:
  // With a copy of the package's own constants.
  PackageRunner(const Package& package, c10::Device device);

  // With the memory of these, by their names in the code. REQUIRES: it stays where it is.
  PackageRunner(const Package& package, c10::Device device, const Constants& constants);
};

}  // namespace torchd
