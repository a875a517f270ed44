// Pooling of channels-last images. LibTorch's max pool wastes time on the index of each maximum.
#include <algorithm>
#include <array>

#include "ATen/native/Pool.h"
#include "ATen/ops/adaptive_avg_pool2d.h"
#include "ATen/ops/max_pool2d.h"

#include "core/kernels/cpu.h"
#include "core/kernels/operators.h"
#include "core/kernels/tensors.h"

namespace torchd {
namespace {

bool AreChannelsLastImages(const at::Tensor& input) {
  return input.dim() == 4 && IsChannelsLast(input) && !input.is_contiguous();
}

// Images by channels.
at::Tensor MeanOfPixels(const at::Tensor& images) {
  const int64_t channels = images.size(1);
  const int64_t pixels = images.size(2) * images.size(3);
  at::Tensor means = NewTensor({images.size(0), channels});
  const simd::Rows<const float> from{FloatsOf(images), pixels * channels};
  const simd::Rows<float> to{means.mutable_data_ptr<float>(), channels};
  InParallel(images.size(0), from.stride, kParallelGrain, [&](int64_t first, int64_t end) {
    for (int64_t i = first; i < end; ++i)
      Simd().average({from[i], channels}, pixels, channels, nullptr, to[i]);
  });
  return means;
}

}  // namespace

at::Tensor MaxPool(const at::Tensor& input, at::IntArrayRef size, at::IntArrayRef stride,
                   at::IntArrayRef padding, at::IntArrayRef dilation, bool ceil_mode) {
  const auto plain = [&] {
    return at::max_pool2d(input, size, stride, padding, dilation, ceil_mode);
  };
  const at::IntArrayRef step = stride.empty() ? size : stride;
  const auto is_pair = [](at::IntArrayRef list) { return list.size() == 1 || list.size() == 2; };
  if (!AreChannelsLastImages(input) ||
      !std::ranges::all_of(std::array{size, step, padding, dilation}, is_pair) ||
      dilation.front() != 1 || dilation.back() != 1)
    return plain();
  const int64_t channels = input.size(1);
  simd::Axis down{input.size(2),           0, size.front(), step.front(), 1, padding.front(),
                  input.size(3) * channels};
  simd::Axis across{input.size(3),  0,        size.back(), step.back(), 1,
                    padding.back(), channels, channels};
  for (simd::Axis* axis : {&down, &across}) {
    if (axis->size < 1 || axis->stride < 1 || axis->padding < 0 || 2 * axis->padding > axis->size ||
        axis->inputs + (2 * axis->padding) < axis->size)
      return plain();
    axis->outputs = at::native::pooling_output_shape<int64_t>(
        axis->inputs, axis->size, axis->padding, axis->stride, 1, ceil_mode);
  }
  at::Tensor output = NewTensor({input.size(0), channels, down.outputs, across.outputs}, at::kFloat,
                                at::MemoryFormat::ChannelsLast);
  const simd::Rows<const float> images{FloatsOf(input), input.stride(0)};
  const simd::Rows<float> lines{output.mutable_data_ptr<float>(), across.outputs * channels};
  InParallel(input.size(0) * down.outputs, lines.stride, kParallelGrain,
             [&](int64_t first, int64_t end) {
               for (int64_t line = first; line < end; ++line) {
                 Simd().pool(images[line / down.outputs], {{}, down, across}, line % down.outputs,
                             channels, lines[line]);
               }
             });
  return output;
}

at::Tensor AdaptiveAveragePool(const at::Tensor& input, at::IntArrayRef size) {
  if (!AreChannelsLastImages(input) || !size.equals({1, 1}))
    return at::adaptive_avg_pool2d(input, size);
  const int64_t channels = input.size(1);
  return MeanOfPixels(input).as_strided({input.size(0), channels, 1, 1},
                                        {channels, 1, channels, channels});
}

at::Tensor Mean(const at::Tensor& input, at::OptionalIntArrayRef dimensions, bool keeps_dimensions,
                std::optional<at::ScalarType> dtype) {
  const auto are = [&](int64_t a, int64_t b) {
    return dimensions && (dimensions->equals({a, b}) || dimensions->equals({b, a}));
  };
  if (dtype || !(are(2, 3) || are(-2, -1)) || !AreChannelsLastImages(input))
    return input.mean(dimensions, keeps_dimensions, dtype);
  const at::Tensor means = MeanOfPixels(input);
  return keeps_dimensions ? means.view({input.size(0), input.size(1), 1, 1}) : means;
}

}  // namespace torchd
