// Internal to core/module/script.
#pragma once

#include <vector>

#include "torch/csrc/jit/ir/ir.h"

namespace torchd {

// In the code's order, each before those of its blocks.
inline std::vector<torch::jit::Node*> NodesIn(torch::jit::Block* block) {
  std::vector<torch::jit::Node*> nodes;
  for (torch::jit::Node* node : block->nodes()) {
    nodes.push_back(node);
    for (torch::jit::Block* inner : node->blocks()) {
      const std::vector<torch::jit::Node*> within = NodesIn(inner);
      nodes.insert(nodes.end(), within.begin(), within.end());
    }
  }
  return nodes;
}

inline bool WritesToAnArgument(const torch::jit::Node* node) {
  const c10::FunctionSchema* schema = node->maybeSchema();
  return schema != nullptr && schema->is_mutable();
}

}  // namespace torchd
