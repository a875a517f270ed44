// A layer's weights, packed for one way of multiplying. A linear layer is treated as a convolution
// whose window is one pixel. Internal to core/kernels.
#pragma once

#include <cstdint>
#include <memory>

#include "ATen/core/Tensor.h"
#include "absl/functional/function_ref.h"

#include "core/kernels/precision.h"
#include "core/kernels/simd/kernels.h"
#include "core/tensor/shared_buffers.h"

namespace torchd {

// Immutable and thread-safe. May throw.
class Weights {
 public:
  virtual ~Weights() = default;

  // REQUIRES: each pixel's channels are next to each other, in the input and in the output.
  virtual void Multiply(const float* input, const simd::Windows& windows,
                        const simd::Output& output) const = 0;

  void AddTo(Footprint& footprint) const { footprint.Add(*packed_); }

 protected:
  SharedBuffer packed_;
};

// `weight` is F32, and is outputs by taps by the inputs of a group.
std::unique_ptr<const Weights> PackWeights(const at::Tensor& weight, int64_t groups,
                                           Precision precision);

// What PackWeights gives for BF16 where the CPU has AMX, which only oneDNN has code for.
std::unique_ptr<const Weights> PackForOneDnn(const at::Tensor& weight);

// A buffer that `fill` writes, which a vector may be read from at any place.
SharedBuffer NewPackedBuffer(int64_t words, absl::FunctionRef<void(float*)> fill);

}  // namespace torchd
