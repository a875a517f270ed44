// transformers' ResNet, with its names for tensors, inputs and outputs.
#pragma once

#include <string_view>

#include "core/module/eager/architecture.h"

namespace torchd {

// Null if `name` is another architecture.
const Architecture* FindTransformersResNet(std::string_view name);

}  // namespace torchd
