#include "core/kernels/weights.h"

#include <algorithm>

#include "core/kernels/cpu.h"
#include "core/kernels/layer.h"
#include "core/kernels/panels.h"
#include "core/kernels/tensors.h"
#include "core/tensor/scope.h"

namespace torchd {
namespace {

class ChannelWeights final : public Weights {
 public:
  explicit ChannelWeights(const at::Tensor& weight) : channels_(weight.size(0)) {
    packed_ = NewPackedBuffer(weight.numel(), [&](float* by_tap) {
      CopyMatrix(FloatsOf(weight), weight.stride(1), weight.stride(0), weight.size(1), channels_,
                 {by_tap, channels_});
    });
  }

  void Multiply(const float* input, const simd::Windows& windows,
                const simd::Output& output) const override {
    const auto& [images, down, across] = windows;
    const auto* const weights = static_cast<const float*>(packed_->data());
    const auto convolve = [&](int64_t first, int64_t end) {
      for (int64_t line = first; line < end; ++line) {
        const int64_t image = line / down.outputs;
        const int64_t row = line % down.outputs;
        Simd().convolve_channels(
            input + (image * images.input_step), windows, row, channels_, weights,
            output.From((image * images.output_step) + (row * down.output_step), 0));
      }
    };
    InParallel(images.outputs * down.outputs, across.outputs * channels_, kParallelGrain, convolve);
  }

 private:
  const int64_t channels_;
};

}  // namespace

SharedBuffer NewPackedBuffer(int64_t words, absl::FunctionRef<void(float*)> fill) {
  const NoScope no_scope;
  const at::Tensor buffer = NewTensor({words + simd::kMostLanes});
  auto* const data = buffer.mutable_data_ptr<float>();
  std::fill_n(data + words, simd::kMostLanes, 0.F);
  fill(data);
  return Deduplicated(buffer.storage());
}

bool GainsFromLowPrecision(int64_t outputs, int64_t inputs, int64_t groups) {
  return groups == 1 && inputs >= 32 && outputs >= 32;
}

std::unique_ptr<const Weights> PackWeights(const at::Tensor& weight, int64_t groups,
                                           Precision precision) {
  simd::Arithmetic arithmetic = ArithmeticFor(precision);
  if (!GainsFromLowPrecision(weight.size(0), weight.size(2), groups))
    arithmetic = simd::Arithmetic::kFloat;
  if (groups > 1 && groups == weight.size(0) && weight.size(2) == 1)
    return std::make_unique<ChannelWeights>(weight);
  if (arithmetic == simd::Arithmetic::kBf16 && HasAmx()) return PackForOneDnn(weight);
  return std::make_unique<Panels>(weight, groups, arithmetic);
}

}  // namespace torchd
