// Loops over channels-last images that treat each channel by itself.
#include <array>
#include <cmath>

#include "core/kernels/simd/loops.h"

namespace torchd::simd::TORCHD_ISA {
namespace {

// Makes up to kPixels neighbouring outputs, and takes kTaps taps of a row at once, so that each
// input is loaded once for all the outputs that use it.
// REQUIRES: kTaps is 1, or else it is the window's width, kStride is right, and it is not dilated.
template <int64_t kPixels, int64_t kTaps, int64_t kStride>
[[gnu::flatten]] void ConvolvePixels(const float* image, const Windows& windows, int64_t row,
                                     int64_t first, int64_t channels, const float* weights,
                                     float* output) {
  const Axis down = windows.down;
  const Axis across = windows.across;
  const int64_t spacing = kTaps == 1 ? across.stride : 1;
  ForEachVector(channels, [&](int64_t channel, auto lanes) {
    std::array<Floats, kPixels> sums;
    Unrolled<kPixels>([&](auto pixel) { sums[pixel] = Floats{}; });
    for (int64_t y = 0; y < down.size; ++y) {
      if (!down.Has(down.InputAt(row, y))) continue;
      const int64_t line = (down.InputAt(row, y) * down.input_step) + channel;
      for (int64_t x = 0; x < (kTaps == 1 ? across.size : 1); ++x) {
        std::array<Floats, kTaps> factors;
        Unrolled<kTaps>([&](auto tap) {
          factors[tap] = Load(weights + (((y * across.size) + x + tap) * channels) + channel);
        });
        int64_t column = across.InputAt(first, x);
        int64_t place = line + (column * across.input_step);
        Unrolled<((kPixels - 1) * kStride) + kTaps>([&](auto i) {
          if (across.Has(column)) {
            const Floats input = lanes.Load(image + place);
            Unrolled<kPixels>([&](auto pixel) {
              const int64_t tap = i - (pixel * kStride);
              if (tap >= 0 && tap < kTaps) sums[pixel] += input * factors[tap];
            });
          }
          column += spacing;
          place += spacing * across.input_step;
          asm("" : "+r"(column), "+r"(place));  // or all of them would be kept, in memory
        });
      }
    }
    Unrolled<kPixels>([&](auto pixel) {
      if (first + pixel < across.outputs)
        lanes.Store(output + (pixel * across.output_step) + channel, sums[pixel]);
    });
  });
}

// Images are often a multiple of 7 wide, and eight sums leave AVX2 no register for 7 taps.
constexpr int64_t kPixelsAtOnce = 7;

auto ConvolverFor(const Axis& across) {
  const auto is = [&](int64_t size, int64_t stride) {
    return across.size == size && across.stride == stride && across.dilation == 1;
  };
  if (is(3, 1)) return ConvolvePixels<kPixelsAtOnce, 3, 1>;
  if (is(3, 2)) return ConvolvePixels<kPixelsAtOnce, 3, 2>;
  if (is(5, 1)) return ConvolvePixels<kPixelsAtOnce, 5, 1>;
  if (is(5, 2)) return ConvolvePixels<kPixelsAtOnce, 5, 2>;
  if (is(7, 1)) return ConvolvePixels<kPixelsAtOnce, 7, 1>;
  return ConvolvePixels<kPixelsAtOnce, 1, 1>;
}

}  // namespace

void ConvolveChannels(const float* image, const Windows& windows, int64_t row, int64_t channels,
                      const float* weights, const Output& output) {
  const Axis& across = windows.across;
  const auto convolve = ConvolverFor(across);
  for (int64_t first = 0; first < across.outputs; first += kPixelsAtOnce) {
    const Output pixels = output.From(first * across.output_step, 0);
    convolve(image, windows, row, first, channels, weights, pixels.data);
    Finish({pixels.data, across.output_step}, Lesser(kPixelsAtOnce, across.outputs - first),
           channels, pixels, across.output_step);
  }
}

[[gnu::flatten]] void Pool(const float* image, const Windows& windows, int64_t row,
                           int64_t channels, float* output) {
  const auto inside = [](const Axis& axis, int64_t output) {
    const int64_t first = axis.InputAt(output, 0);
    return std::pair(first < 0 ? 0 : first * axis.input_step,
                     Lesser(first + axis.size, axis.inputs) * axis.input_step);
  };
  const Axis down = windows.down;
  const Axis across = windows.across;
  const auto [top, bottom] = inside(down, row);
  for (int64_t pixel = 0; pixel < across.outputs; ++pixel, output += across.output_step) {
    const auto [left, right] = inside(across, pixel);
    ForEachVector(channels, [&](int64_t channel, auto lanes) {
      Floats largest = Splat(-INFINITY);
      Floats size{};  // shows whether there was a NaN
      for (int64_t y = top; y < bottom; y += down.input_step) {
        for (int64_t x = left; x < right; x += across.input_step) {
          const Floats input = lanes.Load(image + y + x + channel);
          largest = Max(input, largest);
          size = Larger(size, input);
        }
      }
      lanes.Store(output + channel, size <= INFINITY ? largest : size);
    });
  }
}

[[gnu::flatten]] void Average(Rows<const float> values, int64_t rows, int64_t columns,
                              const float* centers, float* means) {
  // Adding in runs keeps the rounding error of a large image small.
  const auto run = Lesser(256, 8 + static_cast<int64_t>(__builtin_sqrt(static_cast<double>(rows))));
  std::memset(means, 0, columns * sizeof(float));
  for (int64_t first = 0; first < rows; first += run) {
    const int64_t end = Lesser(first + run, rows);
    ForEachVector(columns, [&](int64_t column, auto lanes) {
      const Floats center = centers != nullptr ? lanes.Load(centers + column) : Floats{};
      Floats sum{};
      for (int64_t row = first; row < end; ++row) {
        const Floats distance = lanes.Load(values[row] + column) - center;
        sum += centers != nullptr ? distance * distance : distance;
      }
      sum += lanes.Load(means + column);
      lanes.Store(means + column, end == rows ? sum / static_cast<float>(rows) : sum);
    });
  }
}

}  // namespace torchd::simd::TORCHD_ISA
