// Finds where a graph tolerates rounding errors that PyTorch would not make.
#pragma once

#include "absl/container/flat_hash_set.h"
#include "torch/csrc/jit/ir/ir.h"

namespace torchd {

// The nodes after which every operator is known to keep a small error small. Comparisons, divisions
// and roots do not: they can tell an exact zero from 1e-7. REQUIRES: the graph is frozen.
absl::flat_hash_set<const torch::jit::Node*> NodesThatMayRound(torch::jit::Graph& graph);

// Whether NodesThatMayRound reads the values of the node's constants.
bool MayMagnify(const torch::jit::Node* node);

}  // namespace torchd
