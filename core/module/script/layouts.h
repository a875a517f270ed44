// Internal to core/module/script.
#pragma once

#include <memory>

#include "torch/csrc/jit/ir/ir.h"

namespace torchd {

// Makes the graph give the same answers however its tensors lie in memory. Returns false, with the
// graph as it was, if it looks at strides or writes through what may or may not be a view. May
// throw.
bool MakeIndifferentToLayouts(const std::shared_ptr<torch::jit::Graph>& graph);

}  // namespace torchd
