// Alias analysis: which of a graph's values may share memory.
//
// LibTorch's own analysis believes each operator's schema, but many operators return an input
// without saying so: type_as, dropout, broadcast_tensors. Here an operator may return any of its
// inputs unless it is known not to.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "torch/csrc/jit/ir/ir.h"

namespace torchd {

// How an operator's outputs share memory with its inputs.
enum class Sharing : uint8_t {
  kNever,
  kAlways,      // a view, an in-place operator or a container
  kByLayout,    // a view or a copy, as the schema says: reshape
  kUndeclared,  // perhaps, and the schema does not say so
};

Sharing SharingOf(const torch::jit::Node* node);

// REQUIRES: the graph is inlined, and does not change while this object is in use.
class Aliases {
 public:
  explicit Aliases(torch::jit::Graph& graph);

  // A representative value, which is the same for all values that may share memory.
  const torch::jit::Value* FamilyOf(const torch::jit::Value* value) const;

  bool IsWritten(const torch::jit::Value* value) const;

  // Whether some tensor may be written to after an operator with this `sharing` has aliased it.
  bool WritesAfter(Sharing sharing) const;

 private:
  struct Use {
    const torch::jit::Node* node;
    const torch::jit::Value* value;
  };

  void Join(const torch::jit::Value* a, const torch::jit::Value* b);
  void JoinThroughBlocks(const torch::jit::Node* node);
  void JoinThroughOperator(const torch::jit::Node* node);

  // A union-find forest. FamilyOf compresses its paths.
  mutable absl::flat_hash_map<const torch::jit::Value*, const torch::jit::Value*> parents_;
  absl::flat_hash_map<Sharing, std::vector<Use>> sharers_;
  absl::flat_hash_map<const torch::jit::Value*, std::vector<const torch::jit::Node*>> writers_;
};

std::vector<const torch::jit::Value*> TensorsWrittenBy(const torch::jit::Node* node);

}  // namespace torchd
