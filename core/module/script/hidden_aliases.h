// Internal to core/module/script.
#pragma once

#include <memory>

#include "torch/csrc/jit/ir/ir.h"

namespace torchd {

// Some operators, such as type_as, may return their input though their schema does not say so. If
// the code writes to the result, LibTorch's passes would still make the input a constant that all
// runs share. This marks such inputs as written, and returns whether there were any.
// REQUIRES: the graph is inlined.
bool MarkWritesThroughHiddenAliases(const std::shared_ptr<torch::jit::Graph>& graph);

}  // namespace torchd
