// Winograd's F(4x4, 3x3) convolution, which takes a quarter of the multiplications.
//
// The transformed weights would be four times as large as the plain ones, and reading them from
// memory would take longer than making them. So they are made on each run, a few at a time.
#include <array>

#include "core/kernels/simd/loops.h"

namespace torchd::simd::TORCHD_ISA {
namespace {

// The method evaluates polynomials at 0, ±kNear, ±kFar and infinity. These points give a third of
// the rounding error of the usual 1 and 2.
constexpr float kNear = 0.625F;
constexpr float kFar = 1.5F;
constexpr float kNear2 = kNear * kNear;
constexpr float kFar2 = kFar * kFar;

constexpr int64_t kPatch = 6;
using Line = std::array<Floats, kPatch>;

TORCHD_INLINE Line SpreadInputs(const Line& in) {
  const Floats near_even = in[4] - (kFar2 * in[2]);
  const Floats near_odd = in[3] - (kFar2 * in[1]);
  const Floats far_even = in[4] - (kNear2 * in[2]);
  const Floats far_odd = in[3] - (kNear2 * in[1]);
  return {in[4] + (kNear2 * kFar2 * in[0]) - ((kNear2 + kFar2) * in[2]),
          near_even + (kNear * near_odd),
          near_even - (kNear * near_odd),
          far_even + (kFar * far_odd),
          far_even - (kFar * far_odd),
          in[5] + (kNear2 * kFar2 * in[1]) - ((kNear2 + kFar2) * in[3])};
}

// Leaves out each point's constant factor, which Gather applies more cheaply.
TORCHD_INLINE Line SpreadWeights(Floats first, Floats middle, Floats last) {
  const Floats near = first + (kNear2 * last);
  const Floats far = first + (kFar2 * last);
  return {first,
          near + (kNear * middle),
          near - (kNear * middle),
          far + (kFar * middle),
          far - (kFar * middle),
          last};
}

TORCHD_INLINE std::array<Floats, kWinogradTile> Gather(const Line& in) {
  constexpr float kAtZero = 1 / (kNear2 * kFar2);
  constexpr float kAtNear = 1 / (2 * kNear2 * (kNear2 - kFar2));
  constexpr float kAtFar = 1 / (2 * kFar2 * (kFar2 - kNear2));
  const Floats near_even = in[1] + in[2];
  const Floats near_odd = in[1] - in[2];
  const Floats far_even = in[3] + in[4];
  const Floats far_odd = in[3] - in[4];
  return {(kAtZero * in[0]) + (kAtNear * near_even) + (kAtFar * far_even),
          (kAtNear * kNear * near_odd) + (kAtFar * kFar * far_odd),
          (kAtNear * kNear2 * near_even) + (kAtFar * kFar2 * far_even),
          in[5] + (kAtNear * kNear2 * kNear * near_odd) + (kAtFar * kFar2 * kFar * far_odd)};
}

struct Corner {
  int64_t image, top, left;
};

Corner CornerOf(const Windows& windows, int64_t tile) {
  const int64_t across = PartsIn(windows.across.outputs, kWinogradTile);
  const int64_t down = PartsIn(windows.down.outputs, kWinogradTile);
  return {tile / across / down, tile / across % down * kWinogradTile,
          tile % across * kWinogradTile};
}

// Makes one row of points for `count` input channels: for each point, for each channel, a panel.
template <int64_t kRow>
[[gnu::flatten]] void SpreadPanel(Rows<const float> taps, int64_t count, int64_t columns,
                                  float* points) {
  for (int64_t k = 0; k < count; ++k) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      const int64_t place = (k * columns) + column;
      const auto down = [&](int64_t x) {
        return SpreadWeights(Load(taps[x] + place), Load(taps[3 + x] + place),
                             Load(taps[6 + x] + place))[kRow];
      };
      const Line line = SpreadWeights(down(0), down(1), down(2));
      Unrolled<kPatch>(
          [&](auto x) { Store(points + (((k * kPatch) + x) * kPanelWidth) + column, line[x]); });
    }
  }
}

[[gnu::flatten]] void GatherTile(Rows<const float> points, const Windows& windows, int64_t tile,
                                 int64_t columns, const Output& output) {
  alignas(64) std::array<float, kWinogradTile * kWinogradTile * kPanelWidth> memory;
  const Rows<float> sums{memory.data(), kPanelWidth};
  const auto [image, top, left] = CornerOf(windows, tile);
  const int64_t height = Lesser(kWinogradTile, windows.down.outputs - top);
  const int64_t width = Lesser(kWinogradTile, windows.across.outputs - left);
  for (int64_t column = 0; column < columns; column += kLanes) {
    std::array<Line, kWinogradTile> half;
    Unrolled<kPatch>([&](auto x) {
      Line line;
      Unrolled<kPatch>([&](auto y) { line[y] = Load(points[(y * kPatch) + x] + column); });
      const auto gathered = Gather(line);
      Unrolled<kWinogradTile>([&](auto y) { half[y][x] = gathered[y]; });
    });
    // Where the tile is cut off, each row overwrites the needless end of the one before.
    Unrolled<kWinogradTile>([&](auto y) {
      const auto gathered = Gather(half[y]);
      Unrolled<kWinogradTile>([&](auto x) { Store(sums[(y * width) + x] + column, gathered[x]); });
    });
  }
  std::array<int64_t, kWinogradTile * kWinogradTile> places;
  for (int64_t y = 0; y < height; ++y) {
    for (int64_t x = 0; x < width; ++x) {
      places[(y * width) + x] = (image * windows.images.output_step) +
                                ((top + y) * windows.down.output_step) +
                                ((left + x) * windows.across.output_step);
    }
  }
  FinishAt({sums.data, sums.stride}, height * width, columns, output, places.data());
}

}  // namespace

[[gnu::flatten]] bool SpreadTiles(const float* input, const WinogradTiles& tiles, int64_t first,
                                  int64_t end, float limit) {
  const auto& [images, down, across] = tiles.windows;
  const Rows<float> points = tiles.points;
  Floats largest{};
  for (int64_t tile = first; tile < end; ++tile) {
    const auto [image, top, left] = CornerOf(tiles.windows, tiles.first + tile);
    std::array<const float*, kWinogradPoints> pixels;
    for (int64_t i = 0; i < kWinogradPoints; ++i) {
      const int64_t y = down.InputAt(top, i / kPatch);
      const int64_t x = across.InputAt(left, i % kPatch);
      pixels[i] = down.Has(y) && across.Has(x) ? input + (image * images.input_step) +
                                                     (y * down.input_step) + (x * across.input_step)
                                               : nullptr;
    }
    ForEachVector(tiles.channels, [&](int64_t channel, auto lanes) {
      std::array<Line, kPatch> half;
      Unrolled<kPatch>([&](auto x) {
        Line line;
        Unrolled<kPatch>([&](auto y) {
          const float* const pixel = pixels[(y * kPatch) + x];
          line[y] = pixel != nullptr ? lanes.Load(pixel + channel) : Floats{};
          largest = Larger(largest, line[y]);
        });
        line = SpreadInputs(line);
        Unrolled<kPatch>([&](auto y) { half[y][x] = line[y]; });
      });
      float* point = points.data + (tile * tiles.channels) + channel;
      Unrolled<kPatch>([&](auto y) {
        const Line line = SpreadInputs(half[y]);
        Unrolled<kPatch>([&](auto x) {
          lanes.Store(point, line[x]);
          point += points.stride;
        });
      });
    });
  }
  return Reduced(largest, Larger) <= limit;
}

void ConvolveTiles(const WinogradTiles& tiles, const float* weights, int64_t columns,
                   const Output& output, float* scratch) {
  constexpr std::array kSpreaders = {SpreadPanel<0>, SpreadPanel<1>, SpreadPanel<2>,
                                     SpreadPanel<3>, SpreadPanel<4>, SpreadPanel<5>};
  float* const spread = scratch;
  const int64_t width = InWholeVectors(columns);
  // The odd vector keeps the points out of each other's cache sets.
  const Rows<float> sums{spread + (kPatch * kWinogradSlice * kPanelWidth),
                         (tiles.count * width) + kLanes};
  std::array<const float*, kMostWinogradTiles> inputs;
  for (int64_t i = 0; i < tiles.count; ++i) inputs[i] = tiles.points.data + (i * tiles.channels);
  const Rows<const float> taps{weights, tiles.channels * columns};
  for (int64_t first = 0; first < tiles.channels; first += kWinogradSlice) {
    const int64_t count = Lesser(kWinogradSlice, tiles.channels - first);
    const bool is_last = first + count == tiles.channels;
    const float* const next = is_last ? taps[9] : weights + ((first + count) * columns);
    for (int64_t point = 0; point < kWinogradPoints; ++point) {
      if (point % kPatch == 0)
        kSpreaders[point / kPatch]({weights + (first * columns), taps.stride}, count, columns,
                                   spread);
      const int64_t quarter = kWinogradSlice * columns / 4;
      MultiplyInto({.inputs = inputs.data(),
                    .offset = (point * tiles.points.stride) + first,
                    .rows = tiles.count,
                    .depth = count,
                    .weights = {spread + (point % kPatch * kPanelWidth), kPatch * kPanelWidth},
                    .columns = columns,
                    .ahead = next + (point / 4 * taps.stride) + (point % 4 * quarter),
                    .ahead_words = quarter},
                   {sums[point], width}, first > 0);
    }
  }
  for (int64_t i = 0; i < tiles.count; ++i)
    GatherTile({sums.data + (i * width), sums.stride}, tiles.windows, tiles.first + i, columns,
               output);
}

}  // namespace torchd::simd::TORCHD_ISA
