// Converts between LibTorch's tensors and plain types and bytes.
#pragma once

#include <span>
#include <string_view>

#include "ATen/core/Tensor.h"
#include "absl/functional/function_ref.h"

#include "core/base/status.h"
#include "core/format/array.h"

namespace torchd {

// Fails for a tensor that has no plain bytes: quantized, sparse, nested.
absl::StatusOr<TensorType> TypeOf(const at::Tensor& tensor);

// A contiguous CPU tensor whose bytes `fill` writes. BOOL bytes above 1 become 1.
absl::StatusOr<at::Tensor> MakeTensor(const TensorType& type,
                                      absl::FunctionRef<absl::Status(std::span<char>)> fill);

// A row-major CPU copy of `tensor`, or `tensor` itself if it already is one. May throw.
at::Tensor Dense(const at::Tensor& tensor);

// REQUIRES: `dense` came from Dense or MakeTensor, and outlives the result.
std::string_view BytesOf(const at::Tensor& dense);

absl::StatusOr<at::Tensor> ToTensor(const Array& array);
absl::StatusOr<Array> ToArray(const at::Tensor& tensor);

// REQUIRES: LibTorch has the dtype. That holds for any dtype that TypeOf returns.
at::ScalarType ToScalarType(DType dtype);

}  // namespace torchd
