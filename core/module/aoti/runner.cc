#include "core/module/aoti/runner.h"

#include <stdexcept>
#include <utility>

#include "ATen/ops/from_blob.h"

namespace torchd {
namespace {

// LibTorch never frees the handles that it makes for constants, so it gets them only where it must
// fold them at once, and then as views.
PackageRunner::Constants ForFolding(const PackageRunner::Constants& constants, bool folds) {
  PackageRunner::Constants views;
  for (const auto& [name, tensor] : constants) {
    if (folds) views[name] = UnownedView(tensor);
  }
  return views;
}

// LibTorch takes them by a reference that is not const.
PackageRunner::Constants& Unconst(const PackageRunner::Constants& temporary) {
  return const_cast<PackageRunner::Constants&>(temporary);
}

}  // namespace

PackageRunner::PackageRunner(const Package& package, c10::Device device)
    : AOTIModelContainerRunner(package.library(), 1, device.str(), package.library().parent_path(),
                               /*run_single_threaded=*/false) {}

PackageRunner::PackageRunner(const Package& package, c10::Device device, Constants constants,
                             bool folds)
    : AOTIModelContainerRunner(package.library(), 1, device.str(), package.library().parent_path(),
                               Unconst(ForFolding(constants, folds))),
      constants_(std::move(constants)) {
  if (folds) return;
  std::unordered_map<std::string, AtenTensorHandle> handles;
  for (auto& [name, tensor] : constants_)
    handles[name] = reinterpret_cast<AtenTensorHandle>(&tensor);
  if (update_user_managed_constant_buffer_func_(
          container_handle_, reinterpret_cast<AOTInductorConstantMapHandle>(&handles),
          /*use_inactive=*/false, /*validate_full_update=*/true) != AOTI_RUNTIME_SUCCESS) {
    throw std::runtime_error("the package's runtime refused its constants");
  }
}

at::Tensor UnownedView(const at::Tensor& tensor) {
  if (!tensor.has_storage()) return tensor;
  return at::from_blob(const_cast<void*>(tensor.const_data_ptr()), tensor.sizes(), tensor.strides(),
                       tensor.options());
}

}  // namespace torchd
