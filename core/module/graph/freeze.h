// Specialises a TorchScript method to one module's attributes. LibTorch's own freezing would keep
// the weights in memory for as long as the module's classes live.
#pragma once

#include <memory>
#include <vector>

#include "ATen/core/ivalue.h"
#include "absl/container/flat_hash_set.h"
#include "torch/csrc/jit/ir/ir.h"

#include "core/base/status.h"

namespace torchd {

using StorageSet = absl::flat_hash_set<const c10::StorageImpl*>;

// Adds the storages of the tensors in `value`.
void AddStorages(const c10::IValue& value, StorageSet& storages);

// Its methods are called once each, in this order, and may throw.
class FrozenMethod {
 public:
  // Replaces attributes with constants, and folds them. UNIMPLEMENTED if the method writes to the
  // module, or uses it for anything but reading attributes.
  absl::Status Freeze(torch::jit::Function& method, const c10::IValue& module);

  const std::shared_ptr<torch::jit::Graph>& graph() const { return graph_; }

  // Moves the remaining attributes out of the graph and returns them, so that replicas can clone
  // them. Instead of the module, the graph then takes a tuple with the result at `index`.
  c10::IValue TakeState(size_t index);

 private:
  absl::Status ReadAttributes(const c10::IValue& module);
  absl::Status CheckOnlyReads() const;
  void RemoveDeadCode();

  std::shared_ptr<torch::jit::Graph> graph_;
  StorageSet in_code_;              // the original code's constants, which versions share
  bool has_hidden_writes_ = false;  // see GraphFacts

  // Attributes that no constant can hold, and the graph's extra inputs that stand for them.
  std::vector<c10::IValue> containers_;
  std::vector<torch::jit::Value*> container_inputs_;
};

}  // namespace torchd
