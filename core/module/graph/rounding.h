// Where a graph can bear rounding errors that PyTorch does not make. Internal to
// core/module/script.
#pragma once

#include "absl/container/flat_hash_set.h"
#include "torch/csrc/jit/ir/ir.h"

namespace torchd {

// The nodes after which every operator is known to keep a small error small. A comparison, a
// division or a root is not: it can tell an exact zero from 1e-7. REQUIRES: the graph is frozen.
absl::flat_hash_set<const torch::jit::Node*> NodesThatMayRound(torch::jit::Graph& graph);

}  // namespace torchd
