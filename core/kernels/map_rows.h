// Internal to core/kernels.
#pragma once

#include "core/kernels/operators.h"
#include "core/kernels/tensors.h"

namespace torchd {

// A new tensor like `input`, in which map(from, to) has written each row of the last dimension.
// REQUIRES: `input` is F32, has a dimension, and is not empty.
template <typename Map>
at::Tensor MapRows(const at::Tensor& input, const Map& map) {
  const at::Tensor dense = Contiguous(input);
  at::Tensor output = NewTensor(input.sizes());
  const int64_t width = input.size(-1);
  const simd::Rows<const float> from{FloatsOf(dense), width};
  const simd::Rows<float> to{output.mutable_data_ptr<float>(), width};
  InParallel(input.numel() / width, width, kParallelGrain, [&](int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row) map(from[row], to[row]);
  });
  return output;
}

}  // namespace torchd
