// How a module's named tensors lie in memory, for any kind of module.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"

#include "core/checkpoint/checkpoint.h"
#include "core/checkpoint/state_spec.h"
#include "core/tensor/cloner.h"

namespace torchd {

// Like Tensor::copy_, but `to` may have zero strides. Returns whether it does. May throw.
bool CopyInto(at::Tensor to, at::Tensor from);

// New weights replace storages, not attributes, so everything that refers to a weight sees the new
// values: a tied name, a view, a scripted LSTM's list of flat weights.
class StateLayout {
 public:
  struct Entry {
    std::string name;
    at::Tensor tensor;
    bool is_parameter = true;
    bool optional = false;  // if no weights are given for it, clones get an empty tensor
  };

  // Moves the prototype's parameter data into `own_weights`, so that a module which serves other
  // weights does not keep its own in memory. Afterwards the prototype can only be cloned, by a
  // cloner that was passed to Bind. Pass null if the parameters are uninitialised. May throw.
  StateLayout(std::vector<Entry> prototype_state, StateDict* own_weights);

  const StateSpec& spec() const { return spec_; }
  StateSpec& spec() { return spec_; }
  // The memory that the module's state takes with these weights.
  size_t bytes(const StateDict& weights) const;

  // Records that the module has weights which no checkpoint can reach.
  void MarkFixed(std::string reason) { spec_.fixed_reason = std::move(reason); }

  // Makes `cloner` give clones of the prototype these weights and their kinds, without a copy
  // where the layouts agree. `weights` are as for Module::Prepare. May throw.
  absl::Status Bind(const StateDict& weights, TensorCloner& cloner, bool may_grow = false) const;

 private:
  // The entries on one storage.
  struct Group {
    c10::Storage storage;
    std::vector<Entry> entries;
    bool has_data = true;
  };

  // The group with its first dimension enlarged; nullopt unless `weights` have more rows for it.
  static std::optional<Group> Grown(const Group& group, const StateDict& weights);
  static absl::StatusOr<c10::Storage> Fill(const Group& group, const StateDict& weights);

  std::vector<Group> groups_;
  StateSpec spec_;
};

}  // namespace torchd
