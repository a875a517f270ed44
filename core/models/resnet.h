// timm's ResNets, with its names for tensors.
#pragma once

#include <string_view>

#include "core/module/eager/architecture.h"

namespace torchd {

// Null if `name` is another architecture.
const Architecture* FindResNet(std::string_view name);

}  // namespace torchd
