#include "core/kernels/tensors.h"

#include <algorithm>
#include <utility>

#include "core/kernels/cpu.h"

namespace torchd {

bool IsChannelsLast(const at::Tensor& tensor) {
  if (!IsDenseFloat(tensor) || tensor.dim() < 2 || tensor.numel() == 0) return false;
  int64_t expected = 1;
  const auto is_next = [&](int64_t dimension) {
    const int64_t size = tensor.size(dimension);
    return tensor.stride(dimension) == std::exchange(expected, expected * size) || size == 1;
  };
  bool is_dense = is_next(1);
  for (int64_t i = tensor.dim() - 1; i > 1; --i) is_dense &= is_next(i);
  return is_dense && is_next(0);
}

void CopyMatrix(const float* from, int64_t row_step, int64_t column_step, int64_t rows,
                int64_t columns, simd::Rows<float> to) {
  if (row_step == 1 && column_step != 1)
    return Simd().transpose({from, column_step}, columns, rows, to);
  for (int64_t row = 0; row < rows; ++row, from += row_step) {
    if (column_step == 1) {
      std::copy_n(from, columns, to[row]);
    } else {
      for (int64_t i = 0; i < columns; ++i) to[row][i] = from[i * column_step];
    }
  }
}

at::Tensor PaddedChannelsLast(const at::Tensor& images, int64_t margin, int64_t width) {
  const int64_t channels = images.size(1);
  const int64_t height = images.size(2);
  const int64_t filled = images.size(3);
  at::Tensor result = NewTensor({images.size(0), channels, height, width}, at::kFloat,
                                at::MemoryFormat::ChannelsLast);
  const float* const from = FloatsOf(images);
  const simd::Rows<float> lines{result.mutable_data_ptr<float>(), width * channels};
  const at::IntArrayRef steps = images.strides();
  InParallel(images.size(0) * height, lines.stride, kParallelGrain,
             [&](int64_t first, int64_t end) {
               for (int64_t line = first; line < end; ++line) {
                 float* const pixels = std::fill_n(lines[line], margin * channels, 0.F);
                 CopyMatrix(from + (line / height * steps[0]) + (line % height * steps[2]),
                            steps[3], steps[1], filled, channels, {pixels, channels});
                 std::fill(pixels + (filled * channels), lines[line + 1], 0.F);
               }
             });
  return result;
}

simd::Windows WindowsBetween(const at::Tensor& input, const at::Tensor& output) {
  const auto axis = [&](int64_t dimension) {
    return simd::Axis{.inputs = input.size(dimension),
                      .outputs = output.size(dimension),
                      .input_step = input.stride(dimension),
                      .output_step = output.stride(dimension)};
  };
  return {axis(0), axis(2), axis(3)};
}

}  // namespace torchd
