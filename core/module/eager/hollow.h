// Internal to core/module/eager.
#pragma once

#include <memory>

#include "core/module/eager/clone.h"

namespace torchd {

// Calls `build` without initialising the parameters, which is nearly all of a constructor's work.
// One that the constructor reads is NaN. May throw.
std::shared_ptr<torch::nn::Module> BuildHollow(const ModuleBuilder& build);

}  // namespace torchd
