// Deep clones of TorchScript objects. Internal to core/module/script.
#pragma once

#include <vector>

#include "ATen/core/ivalue.h"
#include "absl/container/flat_hash_map.h"

#include "core/tensor/cloner.h"

namespace torchd {

// Clones objects, lists, tuples and dicts, preserving aliasing. Clones keep their class, so they
// reuse its compiled and optimised code. May throw.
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

// Clones `source` with cloners of its own. A storage's first lazy clone must not race with another,
// so this is also called on an object before threads share it. May throw.
c10::IValue DeepClone(const c10::IValue& source);

// Detects changes to the objects, lists and dicts that an ObjectCloner has made. State that cannot
// be inspected always counts as changed.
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
