// Between LibTorch's tensors and the raw memory that core/kernels/simd works on. Internal to
// core/kernels.
#pragma once

#include <cstdint>

#include "ATen/EmptyTensor.h"
#include "ATen/Parallel.h"
#include "ATen/core/Tensor.h"

#include "core/kernels/simd/kernels.h"

namespace torchd {

// Values below which a second thread costs more than it saves, in a pass over memory.
inline constexpr int64_t kParallelGrain = 16384;
// Likewise, the multiplications of a product.
inline constexpr int64_t kProductGrain = 131072;

inline bool IsDenseFloat(const at::Tensor& tensor) {
  return tensor.defined() && tensor.scalar_type() == at::kFloat && tensor.is_cpu() &&
         tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_neg() &&
         !tensor._is_zerotensor();
}

// Whether the tensor is F32, not empty, and dense with its second dimension innermost.
bool IsChannelsLast(const at::Tensor& tensor);

// Like at::empty, without the dispatcher's overhead.
inline at::Tensor NewTensor(at::IntArrayRef sizes, at::ScalarType dtype = at::kFloat,
                            at::MemoryFormat format = at::MemoryFormat::Contiguous) {
  return at::detail::empty_cpu(sizes, dtype, /*pin_memory=*/false, format);
}

// Null for an undefined tensor.
inline const float* FloatsOf(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.const_data_ptr<float>() : nullptr;
}

// Runs body(first, end) over [0, count), on as many threads as the work deserves. `cost` is each
// item's share of `grain`.
template <typename Body>
void InParallel(int64_t count, int64_t cost, int64_t grain, const Body& body) {
  if (count * cost <= grain) return body(0, count);
  at::parallel_for(0, count, grain / cost, body);
}

// The offset of the matrix, or other block, that `index` counts to in the first `rank` dimensions.
inline int64_t OffsetOf(const at::Tensor& tensor, int64_t rank, int64_t index) {
  int64_t offset = 0;
  for (int64_t i = rank - 1; i >= 0; index /= tensor.sizes()[i--])
    offset += index % tensor.sizes()[i] * tensor.strides()[i];
  return offset;
}

// Elements are `row_step` apart down the matrix, and `column_step` apart across it.
void CopyMatrix(const float* from, int64_t row_step, int64_t column_step, int64_t rows,
                int64_t columns, simd::Rows<float> to);

// The same F32 images, with each pixel's channels next to each other and `margin` columns of zeros
// on the left. They are `width` wide in all, and zeros fill the right. REQUIRES: they fit.
at::Tensor PaddedChannelsLast(const at::Tensor& images, int64_t margin, int64_t width);

// The `input` and `output` are images by channels by height by width.
simd::Windows WindowsBetween(const at::Tensor& input, const at::Tensor& output);

}  // namespace torchd
