// Prepares the operands of Arithmetic::kCrossed, and decides which of them are fit for it.
#include "core/kernels/simd/loops.h"

namespace torchd::simd::TORCHD_ISA {
namespace {

// A value is slight if it is this many times smaller than is typical.
constexpr float kSlight = 32;

TORCHD_INLINE float PowerOfTwoNear(float x) {
  return std::bit_cast<float>(std::bit_cast<uint32_t>(x * 1.4142F) & 0x7F800000U);
}

}  // namespace

[[gnu::flatten]] bool CrossWeights(Rows<const float> weights, int64_t depth, int64_t columns,
                                   float typical, float* corrections) {
  const auto length = static_cast<float>(depth);
  const float unit = 1 / (kSlight * typical * typical);
  float unfit = 0;
  ForEachVector(columns, [&](int64_t column, auto lanes) {
    Floats sum{};
    Floats squares{};
    Floats slight{};
    for (int64_t k = 0; k < depth; k += 4) {
      const auto weight = [&](int64_t i) { return lanes.Load(weights[k + i] + column); };
      const Floats product = weight(0) * weight(1);
      sum += product;
      squares += (product * unit) * (product * unit);
      Unrolled<4>(
          [&](auto i) { slight += Abs(weight(i)) < typical / kSlight ? Splat(1) : Floats{}; });
    }
    lanes.Store(corrections + column, -sum);
    const auto is_fit = squares < length && slight < length / 8;
    unfit += Sum(lanes.Keep(is_fit ? Floats{} : Splat(1)));
  });
  return unfit == 0;
}

[[gnu::flatten]] bool CrossInputs(const float* const* taps, int64_t step, int64_t count,
                                  int64_t offset, int64_t depth, float typical, float* row) {
  const auto each_vector = [&](auto body) {
    for (int64_t tap = 0; tap < count; ++tap) {
      const float* const values = taps[tap * step] + offset;
      for (int64_t i = 0; i < depth; i += kLanes) body(Load(values + i), (tap * depth) + i);
    }
  };
  const auto length = static_cast<float>(count * depth);
  Floats total{};
  each_vector([&](Floats x, int64_t) { total += x * x; });
  const float size = __builtin_sqrtf(Sum(total) / length);
  if (!(size > 1e-15F && size < 1e15F)) return false;

  const float factor = PowerOfTwoNear(typical / size);
  Floats sum{};
  Floats solid{};
  each_vector([&](Floats x, int64_t place) {
    solid += Abs(x) > size / kSlight ? Splat(1) : Floats{};
    x *= factor;
    sum += x * Swapped<1>(x);
    Store(row + place, x);
  });
  row[count * depth] = -Sum((LaneNumbers() & 3) == 0 ? sum : Floats{});
  row[(count * depth) + 1] = 1 / factor;
  return Sum(solid) >= length / 4;
}

}  // namespace torchd::simd::TORCHD_ISA
