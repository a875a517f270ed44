// Finds the layers in frozen graphs, and packs each together with the operators that follow it.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "core/kernels/layer.h"
#include "core/module/graph/freeze.h"

namespace torchd {

// Returns each packed layer once. A weight that the code also uses in another way, such as an
// embedding that is tied to the output layer, is left alone, so that it is in memory only once.
// May throw.
std::vector<std::shared_ptr<const PackedLayer>> PackLayers(std::span<const FrozenMethod> methods,
                                                           Precision precision);

}  // namespace torchd
