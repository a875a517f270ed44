// torchd's kernels as nodes of a graph. Internal to core/module/script.
#pragma once

#include <memory>

#include "torch/csrc/jit/ir/ir.h"

#include "core/kernels/layer.h"

namespace torchd {

// Puts `layer` in the place of `node`, which is destroyed. `residual` may be null.
void ReplaceWithLayer(torch::jit::Node* node, std::shared_ptr<const PackedLayer> layer,
                      torch::jit::Value* input, torch::jit::Value* residual);

bool IsPackedLayer(const torch::jit::Node* node);

// Replaces each operator of which core/kernels/operators.h has a form.
void UseOwnOperators(torch::jit::Graph& graph);

}  // namespace torchd
