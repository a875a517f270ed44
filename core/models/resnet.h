// timm's ResNets, with its names for tensors.
#pragma once

#include <string_view>

#include "core/module/eager/architecture.h"

namespace torchd {

bool IsResNet(std::string_view architecture);
const Architecture& ResNetArchitecture();

}  // namespace torchd
