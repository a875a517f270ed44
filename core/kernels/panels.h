// An F32 matrix product for CPUs that have AVX2 but not AVX-512, where oneDNN's is 10 to 20%
// slower. Internal to core/kernels.
#pragma once

#include <cstdint>

#include "ATen/core/Tensor.h"

#include "core/kernels/layer.h"

namespace torchd {

// A layer's weights, in panels of 16 outputs. Immutable and thread-safe. Its methods may throw.
class Panels {
 public:
  // Whether this CPU should multiply by an F32 weight of outputs by inputs in this way.
  static bool Suit(const at::Tensor& weight);

  // REQUIRES: the CPU has AVX2, the outputs are a multiple of 16 and the inputs of 4, and `bias` is
  // contiguous.
  Panels(const at::Tensor& weight, at::Tensor bias);

  // Fills `output`, applies the epilogue, and returns the result.
  // REQUIRES: `input` and `output` are dense, with the channels as their innermost dimension.
  at::Tensor Run(const at::Tensor& input, const at::Tensor& output, const at::Tensor& residual,
                 const Epilogue& epilogue) const;

  void AddTo(Footprint& footprint) const { footprint.Add(*weights_); }

 private:
  const int64_t outputs_;
  const int64_t inputs_;
  const at::Tensor bias_;
  SharedBuffer weights_;
};

}  // namespace torchd
