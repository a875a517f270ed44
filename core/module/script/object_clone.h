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
};

// Tells whether any object, list or dict that an ObjectCloner made has had a member set since.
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
};

// Whether `value` is an instance of a C++ class, such as a quantized layer's packed weights. Clones
// share these.
bool IsCustomClass(const c10::IValue& value);

}  // namespace torchd
