// The built-in transformers, with transformers' names for tensors, inputs and outputs.
#pragma once

#include "core/module/eager/architecture.h"

namespace torchd {

// Null if the config is of another architecture. May throw.
const Architecture* FindTransformer(const Options& config);

}  // namespace torchd
