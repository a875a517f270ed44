// Products of two tensors of which neither is packed. The right one is packed as it is used.
#include "ATen/ops/matmul.h"

#include <algorithm>
#include <array>
#include <vector>

#include "ATen/ExpandUtils.h"
#include "ATen/ops/linear.h"

#include "core/kernels/cpu.h"
#include "core/kernels/operators.h"
#include "core/kernels/tensors.h"

namespace torchd {
namespace {

// With fewer, packing would be most of the work.
constexpr int64_t kFewestRowsToPack = 4;
constexpr int64_t kRowsAtOnce = 240;
constexpr int64_t kDepthAtOnce = 256;

bool AreFloatMatrices(const at::Tensor& tensor) {
  return IsDenseFloat(tensor) && tensor.dim() >= 2 && tensor.numel() > 0;
}

// REQUIRES: both have the same leading sizes, and the left one's rows are contiguous.
at::Tensor MultiplyMatrices(const at::Tensor& left, const at::Tensor& right, const float* bias) {
  const simd::Kernels& kernels = Simd();
  const int64_t rank = left.dim() - 2;
  const int64_t rows = left.size(-2);
  const int64_t depth = left.size(-1);
  const int64_t columns = right.size(-1);
  c10::DimVector sizes(left.sizes());
  sizes.back() = columns;
  at::Tensor result = NewTensor(sizes);
  const simd::Output whole{.data = result.mutable_data_ptr<float>(), .bias = bias};
  const int64_t panels = at::divup(columns, kernels.panel_width);
  const int64_t bands = at::divup(rows, kRowsAtOnce);
  const int64_t band = at::divup(rows, bands);
  const int64_t row_step = left.stride(-2);
  const int64_t down = right.stride(-2);
  const int64_t across = right.stride(-1);
  const auto multiply = [&](int64_t first, int64_t end) {
    alignas(64) std::array<float, (kDepthAtOnce * 4 + 1) * simd::kMostLanes> packed;
    std::array<const float*, kRowsAtOnce> inputs;
    std::array<int64_t, kRowsAtOnce> places;
    for (int64_t task = first; task < end; ++task) {
      const int64_t matrix = task / panels / bands;
      const int64_t top = task / panels % bands * band;
      const int64_t column = task % panels * kernels.panel_width;
      const int64_t count = std::min(band, rows - top);
      const int64_t width = std::min(kernels.panel_width, columns - column);
      const simd::Rows<const float> own{FloatsOf(left) + OffsetOf(left, rank, matrix), row_step};
      for (int64_t i = 0; i < count; ++i) {
        inputs[i] = own[top + i];
        places[i] = ((matrix * rows) + top + i) * columns;
      }
      const float* const weights =
          FloatsOf(right) + OffsetOf(right, rank, matrix) + (column * across);
      simd::Output output = whole.From(0, column);
      for (int64_t k = 0; k < depth; k += kDepthAtOnce, output = {output.data, output.data}) {
        const int64_t words = std::min(kDepthAtOnce, depth - k);
        CopyMatrix(weights + (k * down), down, across, words, width, {packed.data(), width});
        std::fill_n(&packed[words * width], simd::kMostLanes, 0.F);
        kernels.multiply({.inputs = inputs.data(),
                          .offset = k,
                          .rows = count,
                          .depth = words,
                          .weights = {packed.data(), width},
                          .columns = width},
                         output, places.data());
      }
    }
  };
  InParallel(result.numel() / rows / columns * bands * panels, band * depth * kernels.panel_width,
             kProductGrain, multiply);
  return result;
}

// Of each of a few `vectors` with each row of `matrix`. REQUIRES: the rows of both are contiguous.
at::Tensor DotProducts(const at::Tensor& vectors, const at::Tensor& matrix) {
  const int64_t depth = matrix.size(1);
  at::Tensor result = NewTensor({vectors.size(0), matrix.size(0)});
  const simd::Rows<const float> rows{FloatsOf(matrix), matrix.stride(0)};
  const simd::Rows<float> dots{result.mutable_data_ptr<float>(), matrix.size(0)};
  const int64_t block = at::divup(kParallelGrain * 8, depth);  // stays in the cache for each vector
  InParallel(matrix.size(0), depth, kProductGrain, [&](int64_t first, int64_t end) {
    for (; first < end; first += block) {
      for (int64_t i = 0; i < vectors.size(0); ++i)
        Simd().dot({rows[first], rows.stride}, std::min(block, end - first),
                   FloatsOf(vectors) + (i * depth), depth, dots[i] + first);
    }
  });
  return result;
}

}  // namespace

at::Tensor MatMul(const at::Tensor& left, const at::Tensor& right) {
  if (!AreFloatMatrices(left) || !AreFloatMatrices(right) || left.size(-1) != right.size(-2) ||
      left.size(-2) < kFewestRowsToPack || right.size(-1) < kFewestRowsToPack)
    return at::matmul(left, right);
  const c10::DimVector leading = at::infer_size_dimvector(left.sizes().slice(0, left.dim() - 2),
                                                          right.sizes().slice(0, right.dim() - 2));
  const auto expanded = [&](const at::Tensor& tensor) {
    std::vector<int64_t> sizes(leading.begin(), leading.end());
    sizes.insert(sizes.end(), {tensor.size(-2), tensor.size(-1)});
    return tensor.expand(sizes);
  };
  return MultiplyMatrices(expanded(left.stride(-1) == 1 ? left : Contiguous(left)), expanded(right),
                          nullptr);
}

at::Tensor Linear(const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& bias) {
  if (!AreFloatMatrices(input) || !AreFloatMatrices(weight) || weight.dim() != 2 ||
      input.size(-1) != weight.size(1) || weight.stride(1) != 1 ||
      (bias && (!IsDenseFloat(*bias) || !bias->is_contiguous() ||
                bias->sizes() != weight.sizes().slice(0, 1))))
    return at::linear(input, weight, bias);
  c10::DimVector sizes(input.sizes());
  sizes.back() = weight.size(0);
  const at::Tensor rows = Contiguous(input).flatten(0, -2);
  if (rows.size(0) >= kFewestRowsToPack)
    return MultiplyMatrices(rows, weight.t(), bias ? FloatsOf(*bias) : nullptr).view(sizes);
  const at::Tensor dots = DotProducts(rows, weight).view(sizes);
  return bias ? dots.add_(*bias) : dots;
}

}  // namespace torchd
