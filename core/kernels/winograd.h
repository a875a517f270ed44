// Winograd's F(4x4, 3x3) convolution, which takes a quarter of the multiplications. oneDNN has none
// for x86. Internal to core/kernels.
#pragma once

#include <cstdint>

#include "core/kernels/layer.h"
#include "core/kernels/primitive.h"

namespace torchd {

// Immutable and thread-safe. May throw.
class Winograd {
 public:
  // Its weights are four times as large, so it pays only while they stay in a core's caches.
  static bool SuitsLayer(const ConvolutionLayer& layer);

  // A value's rounding error, or its NaN, reaches its whole tile. So this is false for an input
  // with a huge one, such as a mark for missing data. REQUIRES: `input` is as for Run.
  static bool AcceptsInput(const at::Tensor& input);

  Winograd(const at::Tensor& weight, at::Tensor bias);

  // REQUIRES: both are F32 and channels-last, and of the right shapes.
  void Run(const at::Tensor& input, const at::Tensor& output) const;

  size_t bytes() const { return weights_.bytes(); }

 private:
  dnnl::primitive_desc Describe(int64_t tiles, const dnnl::memory::desc& weights) const;

  int64_t outputs_;
  int64_t inputs_;
  at::Tensor bias_;
  PackedWeights weights_;
};

}  // namespace torchd
