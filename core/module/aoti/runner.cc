#include "core/module/aoti/runner.h"

#include "ATen/ops/from_blob.h"
#include "torch/version.h"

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
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14
      AOTIModelContainerRunner(package.library(), 1, device.str(), package.library().parent_path(),
                               views()) {
#else
      AOTIModelContainerRunner(package.library(), 1, device.str(), package.library().parent_path(),
                               /*run_single_threaded=*/false) {
  // An older runner always loads the package's own constants, so replace and free them.
  update_constant_buffer(views(), /*use_inactive=*/true, /*validate_full_updates=*/false,
                         /*user_managed=*/true);
  swap_constant_buffer();
  free_inactive_constant_buffer();
#endif
  std::unordered_map<std::string, AtenTensorHandle> handles;
  extract_constants_map_func_(container_handle_,
                              reinterpret_cast<AOTInductorConstantMapHandle>(&handles),
                              /*use_inactive=*/false);
  for (const auto& [name, handle] : handles) Adopt(handle);
}

}  // namespace torchd
