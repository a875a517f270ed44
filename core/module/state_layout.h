// How a module's named tensors lie in memory, for any kind of module.
#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"

#include "core/checkpoint/checkpoint.h"
#include "core/checkpoint/state_spec.h"
#include "core/tensor/cloner.h"
#include "core/tensor/kind.h"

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
  // Notes which tensors are the weights of linear layers.
  void NoteLayers(const std::map<std::string, std::string>& classes_by_path);

  // Records that the module has weights which no checkpoint can reach.
  void MarkFixed(std::string reason) { spec_.fixed_reason = std::move(reason); }

  // Makes `cloner` give clones of the prototype these weights and their kinds, without a copy
  // where the layouts agree. `weights` may omit a buffer, an optional tensor, or a tensor that a
  // tied one fills. May throw.
  absl::Status Bind(const StateDict& weights, TensorCloner& cloner, bool may_grow = false) const;

  // The entries on one storage.
  struct Group {
    c10::Storage storage;
    std::vector<Entry> entries;
    bool has_data = true;
  };

  // One group's values.
  struct Part {
    c10::Storage storage;
    std::optional<std::vector<int64_t>> sizes;  // set if the tensors have grown, or are left out
    std::vector<Kind> kinds;                    // by entry
  };

  const std::vector<Group>& groups() const { return groups_; }

  // Bind's two steps, for one group. Both may throw.
  static absl::StatusOr<Part> MakePart(const Group& group, const StateDict& weights, bool may_grow);
  static void BindPart(const Group& group, Part part, TensorCloner& cloner);

 private:
  // The group with its first dimension enlarged; nullopt unless `weights` have more rows for it.
  static std::optional<Group> Grown(const Group& group, const StateDict& weights);
  static absl::StatusOr<c10::Storage> Fill(const Group& group, const StateDict& weights);

  std::vector<Group> groups_;
  StateSpec spec_;
};

}  // namespace torchd
