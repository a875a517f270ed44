// How PyTorch pickles a tensor and its storage. Internal to core/format.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "core/base/status.h"
#include "core/format/pickle.h"
#include "core/format/strided.h"

namespace torchd {

struct PickledStorage {
  std::string key;
  std::optional<DType> dtype;  // absent if it is quantized
  int64_t element_size = 1;
  int64_t first_element = 0;  // before PyTorch 0.4, a storage could be a view of another
};

struct PickledTensor {
  std::string storage_key;
  StridedView view;
  bool requires_grad = false;

  TensorType type() const;
};

// Nullopt if the node is not a storage of a known type.
std::optional<PickledStorage> StorageIn(const PickleNode& node);

// Whether the node is a DTensor or a ShardedTensor.
bool IsDistributedTensor(const PickleNode& node);

// A torch.Size, or a tuple of ints. May throw.
Shape ShapeIn(const PickleNode& node);

// Nullopt if the node is not a dense tensor. A DTensor is one if the node has all its values. Fails
// for a malformed dense tensor.
absl::StatusOr<std::optional<PickledTensor>> TensorIn(const PickleNode& node);

}  // namespace torchd
