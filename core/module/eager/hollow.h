#pragma once

#include <memory>

#include "core/module/eager/clone.h"

namespace torchd {

// Calls `build` but skips initialising the parameters, which is nearly all of a constructor's work.
// A parameter that the constructor reads is filled with NaN. May throw.
std::shared_ptr<torch::nn::Module> BuildHollow(const ModuleBuilder& build);

}  // namespace torchd
