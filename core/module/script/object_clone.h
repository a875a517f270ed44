// Deep clones of TorchScript objects. Internal to core/module/script.
#pragma once

#include <vector>

#include "ATen/core/ivalue.h"
#include "absl/container/flat_hash_map.h"

#include "core/tensor/cloner.h"

namespace torchd {

// Clones objects, lists, tuples and dicts, and keeps what they share. Clones keep their class, so
// they run the code that is already compiled and optimised. May throw.
class ObjectCloner {
 public:
  explicit ObjectCloner(TensorCloner& tensors) : tensors_(tensors) {}

  c10::IValue Clone(const c10::IValue& source);

 private:
  friend class ObjectWatcher;

  c10::IValue CloneContainer(const c10::IValue& source);

  TensorCloner& tensors_;
  absl::flat_hash_map<const void*, c10::IValue> clones_;
  bool has_opaque_state_ = false;  // a generator, or an instance of a C++ class
};

// Tells whether any object, list or dict that an ObjectCloner made has had a member set since.
// State that cannot be watched always counts as changed.
class ObjectWatcher {
 public:
  explicit ObjectWatcher(const ObjectCloner& cloner);

  bool Changed() const;

 private:
  struct Snapshot {
    c10::IValue container;
    std::vector<c10::IValue> members;
  };

  std::vector<Snapshot> snapshots_;
  bool has_opaque_state_;
};

// Whether `value` holds weights that LibTorch has packed, as a quantized layer does. They never
// change, so clones share them.
bool IsPackedWeights(const c10::IValue& value);

}  // namespace torchd
