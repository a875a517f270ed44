// torchd's kernels as nodes of a graph.
#pragma once

#include <memory>
#include <span>

#include "torch/csrc/jit/ir/ir.h"

#include "core/kernels/layer.h"

namespace torchd {

// Puts the layer with this index in the place of `node`, which is destroyed. `residual` may be
// null.
void ReplaceWithLayer(torch::jit::Node* node, size_t layer, torch::jit::Value* input,
                      torch::jit::Value* residual);

// While this object lives, the graphs that its thread runs take their layers from `layers`.
class UsingLayers {
 public:
  explicit UsingLayers(std::span<const std::shared_ptr<const PackedLayer>> layers);
  UsingLayers(const UsingLayers&) = delete;
  UsingLayers& operator=(const UsingLayers&) = delete;
  ~UsingLayers();
};

bool IsPackedLayer(const torch::jit::Node* node);

// Replaces ATen's operators with their faster versions in core/kernels/operators.h.
void UseOwnOperators(torch::jit::Graph& graph);

}  // namespace torchd
