// Eager modules behind the Module interface.
#pragma once

#include <string_view>

#include "core/base/status.h"
#include "core/module/eager/architecture.h"
#include "core/module/module.h"

namespace torchd {

// The module is in eval mode. `name` is the architecture's, for errors. May throw.
absl::StatusOr<LoadedModule> BuildEagerModule(const Architecture& architecture,
                                              std::string_view name, const Options& options,
                                              c10::Device device);

}  // namespace torchd
