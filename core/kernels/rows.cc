#include "core/kernels/rows.h"

#include <algorithm>

#include "c10/util/SmallBuffer.h"

#include "core/kernels/cpu.h"
#include "core/kernels/tensors.h"

namespace torchd {

void Band::Locate(const float* input, const simd::Windows& windows, const float* padding,
                  int64_t first, int64_t rows) {
  const auto [images, down, across] = windows;
  inputs.resize(rows * images.size * down.size * across.size);
  places.resize(rows);
  for (int64_t row = 0; row < rows;) {
    const int64_t line = (first + row) / across.outputs;
    const int64_t left = (first + row) % across.outputs;
    const int64_t image = line / down.outputs;
    const int64_t y = line % down.outputs;
    const int64_t count = std::min(rows - row, across.outputs - left);
    const int64_t start = (image * images.output_step) + (y * down.output_step);
    int64_t* const written = &places[row];
    for (int64_t i = 0; i < count; ++i) written[i] = start + ((left + i) * across.output_step);
    const float** read = &inputs[row];
    for (int64_t tap_line = 0; tap_line < images.size * down.size; ++tap_line) {
      const int64_t input_z = images.InputAt(image, images.size > 1 ? tap_line / down.size : 0);
      const int64_t input_y = down.InputAt(y, images.size > 1 ? tap_line % down.size : tap_line);
      const int64_t top = (input_z * images.input_step) + (input_y * down.input_step);
      for (int64_t tap_x = 0; tap_x < across.size; ++tap_x, read += rows) {
        int64_t begin = 0;
        int64_t end = images.Has(input_z) && down.Has(input_y) ? count : 0;
        while (begin < end && !across.Has(across.InputAt(left + begin, tap_x))) ++begin;
        while (begin < end && !across.Has(across.InputAt(left + end - 1, tap_x))) --end;
        const int64_t step = across.stride * across.input_step;
        int64_t place = top + (across.InputAt(left + begin, tap_x) * across.input_step);
        std::fill(read, read + begin, padding);
        for (int64_t i = begin; i < end; ++i, place += step) read[i] = input + place;
        std::fill(read + end, read + count, padding);
      }
    }
    row += count;
  }
}

int64_t WordsFor(int64_t channels, simd::Arithmetic arithmetic) {
  if (arithmetic == simd::Arithmetic::kFloat) return channels;
  return arithmetic == simd::Arithmetic::kBf16 ? at::divup(channels, 2)
                                               : at::divup(channels, 32) * 8;
}

at::Tensor Narrowed(const float* input, simd::Windows& windows, int64_t channels,
                    simd::Arithmetic arithmetic, float limit) {
  const auto [images, down, across] = windows;
  const bool is_bf16 = arithmetic == simd::Arithmetic::kBf16;
  const int64_t words = WordsFor(channels, arithmetic);
  at::Tensor narrowed =
      NewTensor({images.inputs, down.inputs, across.inputs, words + (is_bf16 ? 0 : 1)});
  windows.images.input_step = narrowed.stride(0);
  windows.down.input_step = narrowed.stride(1);
  windows.across.input_step = narrowed.stride(2);
  const simd::Rows<float> pixels{narrowed.mutable_data_ptr<float>(), narrowed.stride(2)};
  const simd::Kernels& kernels = Simd();
  const auto narrow = [&](int64_t first, int64_t end) {
    c10::SmallBuffer<float, 4096> scratch(is_bf16 ? 0 : 4 * words);
    for (int64_t pixel = first; pixel < end; ++pixel) {
      const int64_t line = pixel / across.inputs;
      const float* const values = input + (line / down.inputs * images.input_step) +
                                  (line % down.inputs * down.input_step) +
                                  (pixel % across.inputs * across.input_step);
      is_bf16 ? kernels.round_to_bf16(values, channels, pixels[pixel])
              : kernels.quantize(values, channels, 4 * words, limit, scratch.data(), pixels[pixel]);
    }
  };
  InParallel(narrowed.numel() / pixels.stride, channels, kParallelGrain, narrow);
  return narrowed;
}

}  // namespace torchd
