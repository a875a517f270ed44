// Finds the layers in frozen graphs, each together with the operators that follow it.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "core/kernels/layer.h"
#include "core/module/graph/freeze.h"
#include "core/module/weights/layer_recipe.h"

namespace torchd {

// Replaces the layers with nodes that refer to them by their index in the result. A weight that the
// code also uses in another way, such as an embedding that is tied to the output layer, is left
// alone, so that it is in memory only once. May throw.
std::vector<LayerRecipe> ExtractLayers(std::span<const FrozenMethod> methods);

// The constants whose values would change what Freeze or ExtractLayers makes of `graph`.
StorageSet ConstantsThatMatter(torch::jit::Graph& graph);

}  // namespace torchd
