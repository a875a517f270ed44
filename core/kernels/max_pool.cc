#include <algorithm>
#include <array>
#include <cmath>

#include "ATen/ops/max_pool2d.h"

#include "core/kernels/operators.h"
#include "core/kernels/vectors.h"

namespace torchd {
namespace {

struct Window {
  int64_t size, stride, padding, extent;

  int64_t outputs() const { return ((extent + (2 * padding) - size) / stride) + 1; }
  int64_t First(int64_t output) const { return std::max<int64_t>((output * stride) - padding, 0); }
  int64_t End(int64_t output) const { return std::min((output * stride) - padding + size, extent); }

  bool IsValid() const {
    return size > 0 && stride > 0 && padding >= 0 && 2 * padding <= size &&
           extent + (2 * padding) >= size;
  }
};

TORCHD_VECTORIZED void PoolRow(const float* __restrict image, const Window& down,
                               const Window& across, int64_t row, int64_t channels,
                               float* __restrict out) {
  for (int64_t column = 0; column < across.outputs(); ++column, out += channels) {
    std::fill_n(out, channels, -INFINITY);
    for (int64_t y = down.First(row); y < down.End(row); ++y) {
      for (int64_t x = across.First(column); x < across.End(column); ++x) {
        const float* const pixel = image + (((y * across.extent) + x) * channels);
#pragma omp simd
        for (int64_t i = 0; i < channels; ++i)
          out[i] = pixel[i] > out[i] || std::isnan(pixel[i]) ? pixel[i] : out[i];
      }
    }
  }
}

}  // namespace

at::Tensor MaxPool(const at::Tensor& input, at::IntArrayRef size, at::IntArrayRef stride,
                   at::IntArrayRef padding, at::IntArrayRef dilation, bool ceil_mode) {
  constexpr auto kChannelsLast = at::MemoryFormat::ChannelsLast;
  const auto plain = [&] {
    return at::max_pool2d(input, size, stride, padding, dilation, ceil_mode);
  };
  const at::IntArrayRef step = stride.empty() ? size : stride;
  const auto is_pair = [](at::IntArrayRef list) { return list.size() == 1 || list.size() == 2; };
  if (!IsDenseFloat(input) || input.dim() != 4 || input.numel() == 0 || input.is_contiguous() ||
      !input.is_contiguous(kChannelsLast) || ceil_mode ||
      !std::ranges::all_of(std::array{size, step, padding, dilation}, is_pair) ||
      dilation.front() != 1 || dilation.back() != 1)
    return plain();
  const Window down{size.front(), step.front(), padding.front(), input.size(2)};
  const Window across{size.back(), step.back(), padding.back(), input.size(3)};
  if (!down.IsValid() || !across.IsValid()) return plain();

  const int64_t channels = input.size(1);
  at::Tensor output = NewTensor({input.size(0), channels, down.outputs(), across.outputs()},
                                at::kFloat, kChannelsLast);
  const auto* const in = input.const_data_ptr<float>();
  auto* const out = output.mutable_data_ptr<float>();
  const int64_t row_size = across.outputs() * channels;
  at::parallel_for(0, input.size(0) * down.outputs(), kParallelGrain / row_size,
                   [&](int64_t first, int64_t last) {
                     for (int64_t row = first; row < last; ++row) {
                       PoolRow(in + (row / down.outputs() * input.stride(0)), down, across,
                               row % down.outputs(), channels, out + (row * row_size));
                     }
                   });
  return output;
}

}  // namespace torchd
