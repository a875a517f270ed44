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
  // The transformed weights are four times as large, so this pays only if they fit a core's caches.
  static bool Suits(const ConvolutionLayer& layer);

  // False if `input` has NaN or a huge value, such as a marker for missing data: NaN and rounding
  // errors spread over a whole tile. REQUIRES: `input` is as for Run.
  static bool AcceptsInput(const at::Tensor& input);

  Winograd(const at::Tensor& weight, at::Tensor bias);

  // REQUIRES: both are F32 and channels-last, and of the right shapes.
  void Run(const at::Tensor& input, const at::Tensor& output) const;

  void AddTo(Footprint& footprint) const { weights_.AddTo(footprint); }

 private:
  dnnl::primitive_desc Describe(int64_t tiles, const dnnl::memory::desc& weights) const;

  int64_t outputs_;
  int64_t inputs_;
  at::Tensor bias_;
  PackedWeights weights_;
};

}  // namespace torchd
