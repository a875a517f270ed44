// What a checkpoint holds, whatever its format. No tensor's data is read until it is asked for.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "core/format/derived_source.h"
#include "core/format/dtype.h"
#include "core/format/nested.h"
#include "core/format/safetensors.h"

namespace torchd {

struct StoredTensor {
  std::string name;
  TensorType type;
  SharedBytes data;  // row-major; tied tensors have the same pointer
  std::string kind;
  bool requires_grad = false;
};

// An index into Contents::tensors.
struct TensorIndex {
  size_t index = 0;
};
using Outline = Nested<TensorIndex>;

struct Contents {
  std::vector<StoredTensor> tensors;        // in the file's order
  Metadata metadata;                        // the user's
  std::optional<Outline> outline;           // absent for a flat dict of tensors
  std::vector<std::string> notes;           // describes whatever the reader skipped
  std::string fragment;                     // see DescribeFragment
  std::vector<std::string> unread_tensors;  // the sparse and quantized tensors that it skipped
};

}  // namespace torchd
