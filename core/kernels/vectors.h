// Helpers for torchd's own vectorised loops. Internal to core/kernels.
#pragma once

#include <bit>
#include <cstdint>
#include <initializer_list>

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

// exp(x) for x <= 0, to within 2e-7. Gives 0 below -87, and NaN for NaN.
[[gnu::always_inline]] inline float ExpOfNegative(float x) {
  constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits
  const float rounded = (x * 1.44269504F) + kRounder;
  const float twos = rounded - kRounder;
  const float rest = x - (twos * 0.693359375F) + (twos * 2.12194440e-4F);
  float series = 1.F / 720;
  for (const float term : {1.F / 120, 1.F / 24, 1.F / 6, 1.F / 2, 1.F, 1.F})
    series = (series * rest) + term;
  const auto power = std::bit_cast<float>((std::bit_cast<uint32_t>(rounded) + 127) << 23U);
  return x < -87 ? 0 : series * power;
}

// For loops whose sums must stay in registers.
using EightFloats [[gnu::vector_size(32), gnu::aligned(4), gnu::may_alias]] = float;
[[gnu::always_inline]] inline EightFloats& EightAt(float* first) {
  return *reinterpret_cast<EightFloats*>(first);
}
[[gnu::always_inline]] inline const EightFloats& EightAt(const float* first) {
  return *reinterpret_cast<const EightFloats*>(first);
}

}  // namespace torchd
