// Helpers for torchd's own vectorised loops. Internal to core/kernels.
#pragma once

#include <cstdint>

#include "ATen/EmptyTensor.h"
#include "ATen/Parallel.h"
#include "ATen/core/Tensor.h"

// Compiles a function for AVX-512, AVX2 and the baseline; the loader picks one.
#define TORCHD_VECTORIZED [[gnu::target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")]]

namespace torchd {

// Elements below which a second thread costs more than it saves.
inline constexpr int64_t kParallelGrain = 32768;

inline bool IsDenseFloat(const at::Tensor& tensor) {
  return tensor.defined() && tensor.scalar_type() == at::kFloat && tensor.is_cpu() &&
         tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_neg() &&
         !tensor._is_zerotensor();
}

// Like at::empty, without the dispatcher's overhead.
inline at::Tensor NewTensor(at::IntArrayRef sizes, at::ScalarType dtype = at::kFloat,
                            at::MemoryFormat format = at::MemoryFormat::Contiguous) {
  return at::detail::empty_cpu(sizes, dtype, /*pin_memory=*/false, format);
}

// A ReLU that propagates NaN, as LibTorch's does. oneDNN's gives 0, which hides a broken model.
[[gnu::always_inline]] inline float Relu(float value) { return value < 0 ? 0 : value; }

}  // namespace torchd
