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

// As Tensor::copy_, but `to` may be expanded. Returns whether it is. May throw.
bool CopyInto(at::Tensor to, at::Tensor from);

// New weights replace storages, not attributes. Whatever else refers to a weight then follows it:
// a tied name, a view, a scripted LSTM's list of flat weights.
class StateLayout {
 public:
  struct Entry {
    std::string name;
    at::Tensor tensor;
    bool is_parameter = true;
    bool optional = false;  // with no weights given for it, clones get it empty
  };

  // Moves the prototype's parameter data into `own_weights`, so that a module which serves other
  // weights does not keep its own in memory. From then on the prototype can only be cloned, by a
  // cloner that has been through Bind. Null says that the parameters' values mean nothing. May
  // throw.
  StateLayout(std::vector<Entry> prototype_state, StateDict* own_weights);

  const StateSpec& spec() const { return spec_; }
  StateSpec& spec() { return spec_; }
  // What a module with these weights takes.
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

  // The group as it would be with more rows; nothing unless `weights` have more for it.
  static std::optional<Group> Grown(const Group& group, const StateDict& weights);
  static absl::StatusOr<c10::Storage> Fill(const Group& group, const StateDict& weights);

  std::vector<Group> groups_;
  StateSpec spec_;
};

}  // namespace torchd
