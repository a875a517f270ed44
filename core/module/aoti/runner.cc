#include "core/module/aoti/runner.h"

#include "ATen/ops/from_blob.h"

namespace torchd {

LentConstants::LentConstants(const Constants& constants) {
  for (const auto& [name, tensor] : constants) {
    views_[name] = tensor.has_storage()
                       ? at::from_blob(const_cast<void*>(tensor.const_data_ptr()), tensor.sizes(),
                                       tensor.strides(), tensor.options())
                       : tensor.detach();
  }
}

LentConstants::~LentConstants() {
  views_.clear();
  for (const auto& [tensor, handle] : handles_) {
    // Skip a handle that the runtime has freed, as a later LibTorch may.
    if (tensor.use_count() > 1) aoti_torch_delete_tensor_object(handle);
  }
}

void LentConstants::Adopt(AtenTensorHandle handle) {
  handles_.emplace_back(*reinterpret_cast<at::Tensor*>(handle), handle);
}

PackageRunner::PackageRunner(const Package& package, c10::Device device)
    : AOTIModelContainerRunner(package.library(), 1, device.str(), package.library().parent_path(),
                               /*run_single_threaded=*/false) {}

PackageRunner::PackageRunner(const Package& package, c10::Device device, const Constants& constants)
    : LentConstants(constants),
      AOTIModelContainerRunner(package.library(), 1, device.str(), package.library().parent_path(),
                               views()) {
  std::unordered_map<std::string, AtenTensorHandle> handles;
  extract_constants_map_func_(container_handle_,
                              reinterpret_cast<AOTInductorConstantMapHandle>(&handles),
                              /*use_inactive=*/false);
  for (const auto& [name, handle] : handles) Adopt(handle);
}

}  // namespace torchd
