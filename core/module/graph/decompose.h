#pragma once

#include "torch/csrc/jit/ir/ir.h"

namespace torchd {

// nn.MultiheadAttention and nn.TransformerEncoderLayer call one operator for a whole block. Writes
// those out, so that their layers can be packed. Returns whether there were any. May throw.
// REQUIRES: the graph is inlined.
bool DecomposeBlocks(torch::jit::Graph& graph);

}  // namespace torchd
