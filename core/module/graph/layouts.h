#pragma once

#include <memory>

#include "torch/csrc/jit/ir/ir.h"

namespace torchd {

// Makes the graph's answers independent of its tensors' memory layouts, by giving contiguous copies
// to operators that are not known to accept channels-last. Returns false, leaving the graph as it
// was, if that is impossible or the graph writes through a possible view. May throw.
bool MakeIndifferentToLayouts(const std::shared_ptr<torch::jit::Graph>& graph);

}  // namespace torchd
