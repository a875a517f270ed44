// Bilinear upsampling, for a result that will be sent and so must be contiguous.
#include <algorithm>
#include <vector>

#include "ATen/native/UpSample.h"
#include "ATen/ops/upsample_bilinear2d.h"

#include "core/kernels/operators.h"
#include "core/kernels/tensors.h"

namespace torchd {
namespace {

// The two inputs that an output lies between, along one axis.
struct Between {
  int64_t first = 0, second = 0;
  float first_share = 0, second_share = 0;
};

std::vector<Between> Sources(int64_t inputs, int64_t outputs, bool aligns_corners,
                             std::optional<double> scale) {
  const auto ratio =
      at::native::area_pixel_compute_scale<float>(inputs, outputs, aligns_corners, scale);
  std::vector<Between> all(outputs);
  for (int64_t i = 0; auto& [first, second, first_share, second_share] : all) {
    at::native::compute_source_index_and_lambda(first, second, first_share, second_share, ratio,
                                                i++, inputs, outputs, aligns_corners);
  }
  return all;
}

}  // namespace

at::Tensor UpsampleForReply(const at::Tensor& input, at::OptionalIntArrayRef size,
                            bool aligns_corners, std::optional<at::ArrayRef<double>> scales) {
  const auto plain = [&] { return at::upsample_bilinear2d(input, size, aligns_corners, scales); };
  if (!IsDenseFloat(input) || input.dim() != 4 || input.numel() == 0) return plain();
  const auto sides = at::native::upsample::compute_output_size(input.sizes(), size, scales);
  const int64_t rows = input.size(2);
  const int64_t height = sides[0];
  const int64_t width = sides[1];
  if (height <= rows || width <= input.size(3)) return plain();
  at::Tensor output = NewTensor({input.size(0), input.size(1), height, width});
  using at::native::upsample::get_scale_value;
  const auto down = Sources(rows, height, aligns_corners, get_scale_value(scales, 0));
  const auto across = Sources(input.size(3), width, aligns_corners, get_scale_value(scales, 1));
  const at::Tensor dense = Contiguous(input);
  const simd::Rows<const float> from{FloatsOf(dense), input.size(3)};
  const simd::Rows<float> to{output.mutable_data_ptr<float>(), width};
  const auto upsample = [&](int64_t first, int64_t end) {
    const at::Tensor memory = NewTensor({rows, width});
    const simd::Rows<float> widened{memory.mutable_data_ptr<float>(), width};
    for (int64_t plane = first; plane < end; ++plane) {
      for (int64_t y = 0; y < rows; ++y) {
        const float* const line = from[(plane * rows) + y];
        for (float* next = widened[y]; const auto& [left, right, a, b] : across)
          *next++ = (a * line[left]) + (b * line[right]);
      }
      for (int64_t y = 0; y < height; ++y) {
        const auto [above, below, a, b] = down[y];
        std::transform(widened[above], widened[above + 1], widened[below], to[(plane * height) + y],
                       [a, b](float upper, float lower) { return (a * upper) + (b * lower); });
      }
    }
  };
  InParallel(input.size(0) * input.size(1), height * width, kParallelGrain, upsample);
  return output;
}

}  // namespace torchd
