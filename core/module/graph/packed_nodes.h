// Packed layers as nodes of a graph.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "torch/csrc/jit/ir/ir.h"

#include "core/kernels/layer.h"

namespace torchd {

// Puts the layer with this index in the place of `node`, which is destroyed. `residual` may be
// null.
void ReplaceWithLayer(torch::jit::Node* node, int64_t layer, torch::jit::Value* input,
                      torch::jit::Value* residual);

// Likewise for an LSTM or a GRU. The arguments are as in Recurrence.
void ReplaceWithRecurrence(torch::jit::Node* node, const std::vector<int64_t>& layers,
                           int64_t width);

// While this object lives, the graphs that its thread runs take their layers from `layers`.
class UsingLayers {
 public:
  explicit UsingLayers(std::span<const std::shared_ptr<const PackedLayer>> layers);
  UsingLayers(const UsingLayers&) = delete;
  UsingLayers& operator=(const UsingLayers&) = delete;
  ~UsingLayers();
};

// One of the calling thread's layers. Throws if there is no such layer.
const PackedLayer& LayerAt(int64_t index);

// The first input of such a node is the layer's index.
bool IsPackedLayer(const torch::jit::Node* node);

}  // namespace torchd
