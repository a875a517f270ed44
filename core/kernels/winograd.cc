#include "core/kernels/winograd.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "ATen/ops/einsum.h"
#include "ATen/ops/tensor.h"

#include "core/kernels/vectors.h"

namespace torchd {
namespace {

// A tile of 4 x 4 outputs reads 6 x 6 inputs. After the transform, each of those 36 points is one
// matrix product: [tiles, input channels] x [input channels, output channels].
constexpr int64_t kTile = 4;
constexpr int64_t kPatch = 6;
constexpr int64_t kPoints = kPatch * kPatch;
constexpr int64_t kLanes = 16;  // channels that are transformed at once

constexpr int64_t kMinChannels = 32;
constexpr int64_t kMaxChannelPairs = 128 * 128;
constexpr int64_t kMaxTilesAtOnce = 52;  // so that their transforms stay in the L2 cache
constexpr float kLargestInput = 1024;

using Lanes = std::array<float, kLanes>;
using Patch = std::array<std::array<Lanes, kPatch>, kPatch>;

struct Place {
  int64_t image, top, left;
};

struct Grid {
  int64_t height, width;

  int64_t across() const { return (width + kTile - 1) / kTile; }
  int64_t per_image() const { return across() * ((height + kTile - 1) / kTile); }

  Place PlaceOf(int64_t tile) const {
    const int64_t within = tile % per_image();
    return {tile / per_image(), within / across() * kTile, within % across() * kTile};
  }

  // Negative outside the image.
  int64_t PixelAt(const Place& place, int64_t down, int64_t right) const {
    const int64_t y = place.top + down;
    const int64_t x = place.left + right;
    return y < 0 || y >= height || x < 0 || x >= width ? -1
                                                       : (((place.image * height) + y) * width) + x;
  }
};

// Each transform reads columns and writes rows, so applying it twice covers both dimensions.
[[gnu::always_inline]] inline void TransformColumns(const Patch& in, Patch& out) {
  for (int64_t x = 0; x < kPatch; ++x) {
#pragma omp simd
    for (int64_t lane = 0; lane < kLanes; ++lane) {
      const auto at = [&](int y) { return in[y][x][lane]; };
      const float even = at(4) - (4 * at(2));
      const float odd = at(3) - (4 * at(1));
      const float near_even = at(4) - at(2);
      const float near_odd = 2 * (at(3) - at(1));
      out[x][0][lane] = (4 * at(0)) - (5 * at(2)) + at(4);
      out[x][1][lane] = even + odd;
      out[x][2][lane] = even - odd;
      out[x][3][lane] = near_even + near_odd;
      out[x][4][lane] = near_even - near_odd;
      out[x][5][lane] = (4 * at(1)) - (5 * at(3)) + at(5);
    }
  }
}

[[gnu::always_inline]] inline void InvertColumns(const Patch& in, Patch& out, int64_t columns) {
  for (int64_t x = 0; x < columns; ++x) {
#pragma omp simd
    for (int64_t lane = 0; lane < kLanes; ++lane) {
      const auto at = [&](int y) { return in[y][x][lane]; };
      const float ones = at(1) + at(2);
      const float odd_ones = at(1) - at(2);
      const float twos = at(3) + at(4);
      const float odd_twos = at(3) - at(4);
      out[x][0][lane] = at(0) + ones + twos;
      out[x][1][lane] = odd_ones + (2 * odd_twos);
      out[x][2][lane] = ones + (4 * twos);
      out[x][3][lane] = odd_ones + (8 * odd_twos) + at(5);
    }
  }
}

[[gnu::always_inline]] inline void CopyLanes(const float* __restrict from, float* __restrict to) {
#pragma omp simd
  for (int64_t lane = 0; lane < kLanes; ++lane) to[lane] = from[lane];
}

// A tile's points are `step` apart in `points`.
TORCHD_VECTORIZED void TransformTile(const float* pixels, const Grid& grid, const Place& place,
                                     int64_t channels, float* points, int64_t step) {
  static constexpr std::array<float, kMaxChannelPairs / kMinChannels> kPadding{};
  std::array<const float*, kPoints> sources{};
  for (int64_t i = 0; i < kPoints; ++i) {
    const int64_t pixel = grid.PixelAt(place, (i / kPatch) - 1, (i % kPatch) - 1);
    sources[i] = pixel < 0 ? kPadding.data() : pixels + (pixel * channels);
  }
  alignas(64) Patch patch;
  alignas(64) Patch half;
  for (int64_t first = 0; first < channels; first += kLanes) {
    for (int64_t y = 0; y < kPatch; ++y) {
      for (int64_t x = 0; x < kPatch; ++x)
        CopyLanes(sources[(y * kPatch) + x] + first, patch[y][x].data());
    }
    TransformColumns(patch, half);
    TransformColumns(half, patch);
    for (int64_t y = 0; y < kPatch; ++y) {
      for (int64_t x = 0; x < kPatch; ++x)
        CopyLanes(patch[y][x].data(), points + (((y * kPatch) + x) * step) + first);
    }
  }
}

TORCHD_VECTORIZED void InvertTile(const float* points, int64_t step, const float* bias,
                                  const Grid& grid, const Place& place, int64_t channels,
                                  float* pixels) {
  alignas(64) Patch patch;
  alignas(64) Patch half;
  for (int64_t first = 0; first < channels; first += kLanes) {
    for (int64_t y = 0; y < kPatch; ++y) {
      for (int64_t x = 0; x < kPatch; ++x)
        CopyLanes(points + (((y * kPatch) + x) * step) + first, patch[y][x].data());
    }
    InvertColumns(patch, half, kPatch);
    InvertColumns(half, patch, kTile);
    for (int64_t i = 0; i < kTile * kTile; ++i) {
      const int64_t pixel = grid.PixelAt(place, i / kTile, i % kTile);
      if (pixel < 0) continue;
      float* const out = pixels + (pixel * channels) + first;
#pragma omp simd
      for (int64_t lane = 0; lane < kLanes; ++lane)
        out[lane] = patch[i / kTile][i % kTile][lane] + bias[first + lane];
    }
  }
}

TORCHD_VECTORIZED bool AreModerate(const float* values, int64_t count) {
  int32_t largest = 0;  // compared as bits, so that NaN is the largest
  for (int64_t i = 0; i < count; ++i)
    largest = std::max(largest, std::bit_cast<int32_t>(values[i]) & INT32_MAX);
  return std::bit_cast<float>(largest) <= kLargestInput;
}

}  // namespace

bool Winograd::Suits(const ConvolutionLayer& layer) {
  constexpr ConvolutionLayer::Pair kOnes = {1, 1};
  const at::IntArrayRef sizes = layer.weight.sizes();
  return layer.may_lose_zeros && layer.stride == kOnes && layer.padding == kOnes &&
         layer.dilation == kOnes && layer.groups == 1 && sizes[2] == 3 && sizes[3] == 3 &&
         sizes[0] % kLanes == 0 && sizes[1] % kLanes == 0 &&
         std::min(sizes[0], sizes[1]) >= kMinChannels && sizes[0] * sizes[1] <= kMaxChannelPairs;
}

bool Winograd::AcceptsInput(const at::Tensor& input) {
  return AreModerate(input.const_data_ptr<float>(), input.numel());
}

Winograd::Winograd(const at::Tensor& weight, at::Tensor bias)
    : outputs_(weight.size(0)), inputs_(weight.size(1)), bias_(std::move(bias)) {
  const at::Tensor spread =
      at::tensor({6, 0, 0, -4, -4, -4, -4, 4, -4, 1, 2, 4, 1, -2, 4, 0, 0, 24}, at::kDouble)
          .view({kPatch, 3})
          .div(24);
  const at::Tensor points = at::einsum("ya,oiab,xb->yxio", {spread, weight.to(at::kDouble), spread})
                                .to(at::kFloat)
                                .reshape({kPoints, inputs_, outputs_})
                                .contiguous();
  const dnnl::memory::desc any(points.sizes().vec(), dnnl::memory::data_type::f32,
                               dnnl::memory::format_tag::any);
  weights_.Set(points, Describe(kMaxTilesAtOnce, any).weights_desc());
}

dnnl::primitive_desc Winograd::Describe(int64_t tiles, const dnnl::memory::desc& weights) const {
  const auto points = [&](int64_t channels) {
    return dnnl::memory::desc({kPoints, tiles, channels}, dnnl::memory::data_type::f32,
                              dnnl::memory::format_tag::abc);
  };
  return dnnl::matmul::primitive_desc(CpuEngine(), points(inputs_), weights, points(outputs_),
                                      AttributesWith(Activation::kNone));
}

void Winograd::Run(const at::Tensor& input, const at::Tensor& output) const {
  const Grid grid{input.size(2), input.size(3)};
  const int64_t total = input.size(0) * grid.per_image();
  const int64_t most = kMaxTilesAtOnce * at::get_num_threads();
  const int64_t rounds = (total + most - 1) / most;
  const int64_t per_round = (total + rounds - 1) / rounds;
  const at::Tensor scratch = NewTensor({kPoints * per_round * (inputs_ + outputs_)});
  auto* const spread = scratch.mutable_data_ptr<float>();
  float* const products = spread + (kPoints * per_round * inputs_);
  const auto* const in = input.const_data_ptr<float>();
  auto* const out = output.mutable_data_ptr<float>();
  for (int64_t done = 0; done < total; done += per_round) {
    const int64_t tiles = std::min(per_round, total - done);
    at::parallel_for(0, tiles, 1, [&](int64_t first, int64_t last) {
      for (int64_t i = first; i < last; ++i)
        TransformTile(in, grid, grid.PlaceOf(done + i), inputs_, spread + (i * inputs_),
                      tiles * inputs_);
    });
    Primitive::Find({tiles, inputs_, outputs_}, weights_, [&](const auto& weights) {
      return Describe(tiles, weights);
    })->Run(spread, weights_, nullptr, products);
    at::parallel_for(0, tiles, 1, [&](int64_t first, int64_t last) {
      for (int64_t i = first; i < last; ++i) {
        InvertTile(products + (i * outputs_), tiles * outputs_, bias_.const_data_ptr<float>(), grid,
                   grid.PlaceOf(done + i), outputs_, out);
      }
    });
  }
}

}  // namespace torchd
