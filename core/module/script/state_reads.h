// Finds the weights that a module's code does not read. Internal to core/module/script.
//
// Tracing turns a value that was worked out from a weight beforehand, such as a cached attention
// bias, into a constant. A checkpoint can then change the weight, but not the answers.
#pragma once

#include <vector>

#include "torch/csrc/jit/ir/ir.h"

#include "core/checkpoint/checkpoint.h"
#include "core/checkpoint/state_spec.h"

namespace torchd {

// Its methods may throw.
class StateReads {
 public:
  explicit StateReads(c10::IValue module) : module_(std::move(module)) {}

  // REQUIRES: the graph is inlined, and is one of the module's methods or hooks.
  void Add(torch::jit::Graph& graph);

  // Sets the `fixed_digest` of each tensor that no graph reads, if the graphs have a constant that
  // may derive from it, and of each weight that they have a copy of. `own_weights` are the values
  // that the module was saved with.
  void MarkFixedTensors(const StateDict& own_weights, StateSpec& spec) const;

 private:
  void AddValue(const c10::IValue& value);

  const c10::IValue module_;
  std::vector<at::Tensor> tensors_;  // attributes and constants
  bool has_floats_ = false;
};

}  // namespace torchd
