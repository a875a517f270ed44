// torchd's kernels as nodes of a graph.
#pragma once

#include <memory>

#include "torch/csrc/jit/ir/ir.h"

#include "core/kernels/layer.h"

namespace torchd {

// Puts `layer` in the place of `node`, which is destroyed. `residual` may be null.
void ReplaceWithLayer(torch::jit::Node* node, std::shared_ptr<const PackedLayer> layer,
                      torch::jit::Value* input, torch::jit::Value* residual);

bool IsPackedLayer(const torch::jit::Node* node);

// Replaces ATen's operators with their faster versions in core/kernels/operators.h.
void UseOwnOperators(torch::jit::Graph& graph);

}  // namespace torchd
