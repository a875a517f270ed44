#include "core/module/module.h"

#include <algorithm>

#include "c10/core/DeviceGuard.h"

#include "core/tensor/errors.h"

namespace torchd {

absl::StatusOr<Values> Replica::Run(std::string_view method, const Values& inputs,
                                    const RunHints& hints) {
  const auto is_elsewhere = [&](const NamedValue& input) {
    return input.tensor() != nullptr && input.tensor()->device() != device_;
  };
  return CatchErrors([&] {
    if (device_.is_cpu() && std::ranges::none_of(inputs, is_elsewhere))
      return Call(method, inputs, hints);
    const c10::DeviceGuard on_device(device_);
    Values moved = inputs;
    for (NamedValue& input : moved) {
      if (is_elsewhere(input)) input.value = input.tensor()->to(device_);
    }
    return Call(method, moved, hints);
  });
}

}  // namespace torchd
