// Internal to core/module/script.
#pragma once

#include <memory>

#include "torch/csrc/jit/ir/ir.h"

namespace torchd {

// Makes the graph give the same answers however its tensors lie in memory. An operator that is not
// known to take channels-last tensors gets contiguous copies. Returns false, with the graph as it
// was, if that cannot be done, or if the graph writes through what may or may not be a view. May
// throw.
bool MakeIndifferentToLayouts(const std::shared_ptr<torch::jit::Graph>& graph);

}  // namespace torchd
