// Layers whose weights are packed once for this CPU, fused with the operators that follow them.
#pragma once

#include <array>
#include <cstdint>
#include <memory>

#include "ATen/core/Tensor.h"

#include "core/kernels/activation.h"
#include "core/kernels/precision.h"
#include "core/tensor/shared_buffers.h"

namespace torchd {

// The steps after a layer's multiplication: add the residual, if any, then apply the activation.
struct Epilogue {
  // The addition as the model wrote it. Its form matters if it broadcasts or changes the dtype.
  using Sum = at::Tensor (*)(const at::Tensor& output, const at::Tensor& residual);

  // Applies both steps with LibTorch's operators. `residual` may be undefined. May throw.
  at::Tensor Apply(at::Tensor output, const at::Tensor& residual) const;

  Activation activation = Activation::kNone;
  Sum sum = [](const at::Tensor& output, const at::Tensor& residual) {
    return output.add(residual);
  };
};

// Immutable and thread-safe. It shares no memory with the tensors that it was made from.
class PackedLayer {
 public:
  explicit PackedLayer(Precision precision) : precision_(precision) {}
  virtual ~PackedLayer() = default;

  Precision precision() const { return precision_; }

  // `residual` may be undefined. Throws what LibTorch would for an input that does not fit.
  virtual at::Tensor Run(const at::Tensor& input, const at::Tensor& residual) const = 0;

  virtual void AddTo(Footprint& footprint) const = 0;

 private:
  const Precision precision_;
};

struct LinearLayer {
  at::Tensor weight;  // outputs by inputs, with any strides
  at::Tensor bias;    // may be undefined
};

// In one to three dimensions. Pairs are for the last two; with one, the first of each pair keeps
// its default.
struct ConvolutionLayer {
  using Pair = std::array<int64_t, 2>;

  // A batch norm in eval mode. Its weight and bias may be undefined.
  struct Norm {
    at::Tensor weight, bias, mean, variance;
    double epsilon = 0;
  };

  struct Depth {
    int64_t stride = 1, padding = 0, dilation = 1;
  };

  at::Tensor weight;
  at::Tensor bias;  // may be undefined
  Pair stride = {1, 1};
  Pair padding = {0, 0};
  Pair dilation = {1, 1};
  int64_t groups = 1;
  bool is_transposed = false;
  Pair extra = {0, 0};  // more padding at the far ends: of the output if transposed, else the input
  Norm norm;            // absent if `norm.mean` is undefined
  // Allows Winograd's method, which gives about 1e-7 where the direct one gives an exact zero.
  bool may_lose_zeros = false;
  Depth depth;  // the first of three dimensions
};

// Whether the tensors are F32, on the CPU, not empty, and of shapes that belong together.
bool CanPack(const LinearLayer& layer);
bool CanPack(const ConvolutionLayer& layer);

// Whether a layer gains from a precision below F32. Rounding its inputs must be little of its work.
bool GainsFromLowPrecision(int64_t outputs, int64_t inputs, int64_t groups);

// A convolution's output is channels-last. A layer that would not gain stays in F32. These may
// throw, as when the CPU lacks the precision. REQUIRES: CanPack(layer).
std::unique_ptr<const PackedLayer> Pack(const LinearLayer& layer, Epilogue epilogue,
                                        Precision precision);
std::unique_ptr<const PackedLayer> Pack(const ConvolutionLayer& layer, Epilogue epilogue,
                                        Precision precision);

}  // namespace torchd
