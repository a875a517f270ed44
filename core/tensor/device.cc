#include "core/tensor/device.h"

#include "absl/strings/str_cat.h"
#include "c10/core/impl/DeviceGuardImplInterface.h"

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/tensor/errors.h"

namespace torchd {

absl::StatusOr<c10::Device> FindDevice(const std::string& name) {
  absl::StatusOr<c10::Device> device =
      CatchErrors([&]() -> absl::StatusOr<c10::Device> { return c10::Device(name); });
  // LibTorch keeps the index in one byte, and lets it wrap.
  if (!device.ok() || device->str() != name || device->is_meta()) {
    return InvalidArgument(Quote(name),
                           " is no device to run on; expected one such as cpu or cuda:0");
  }
  if (device->is_cpu()) return c10::Device(c10::kCPU);
  if (!device->has_index()) device->set_index(0);

  const std::string type = c10::DeviceTypeName(device->type());
  const std::string missing = absl::StrCat("there is no device ", Quote(name), ": ");
  if (!c10::impl::hasDeviceGuardImpl(device->type())) {
    return FailedPrecondition(missing, "this LibTorch was built without ", type,
                              "; build torchd against one that has it, or set `device: cpu`");
  }
  const int count = +c10::impl::getDeviceGuardImpl(device->type())->deviceCount();
  if (device->index() < count) return device;
  return FailedPrecondition(missing, "LibTorch sees ", count, " of type ", type,
                            ", numbered from 0");
}

}  // namespace torchd
