// Converts between LibTorch's tensors and a checkpoint's contents.
#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "ATen/core/Tensor.h"
#include "absl/status/statusor.h"

#include "core/format/contents.h"
#include "core/tensor/kind.h"

namespace torchd {

using StateDict = std::map<std::string, at::Tensor>;
using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

// The result refers to the tensors, and copies only those that are not dense on the CPU. Tensors
// with the same memory and layout are tied.
absl::StatusOr<Contents> ContentsOf(const NamedTensors& tensors);
absl::StatusOr<Contents> ContentsOf(const StateDict& tensors);

// Reads the tensors, in order, into memory that belongs to no scope. Tied tensors share memory. If
// `kinds` is null, the kinds that the checkpoint names are treated as unrelated.
absl::StatusOr<NamedTensors> ReadTensors(const Contents& contents, const KindHierarchy* kinds,
                                         c10::Device device = c10::kCPU);

// Converts lazily to another floating-point dtype. Reading fails if a value overflows `dtype`.
StoredTensor Converted(StoredTensor tensor, DType dtype);

// Reads `count` elements, starting at index `first`, as a 1-D tensor.
absl::StatusOr<at::Tensor> ReadElements(DType dtype, const ByteSource& data, int64_t first,
                                        int64_t count);

}  // namespace torchd
