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
  const float unit = 1 / (16 * typical * typical);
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
    // The pairs' products must stay under 16 times the size of a sum of typical terms.
    const auto is_fit = squares < length && slight < length / 8;
    unfit += Sum(lanes.Keep(is_fit ? Floats{} : Splat(1)));
  });
  return unfit == 0;
}

[[gnu::flatten]] bool CrossInputs(const float* const* taps, int64_t step, int64_t count,
                                  int64_t offset, int64_t depth, float typical, const float* reach,
                                  float* row) {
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
  const bool is_moderate = size > 1e-15F && size < 1e15F;  // and so not NaN
  if (!is_moderate) return false;

  const float factor = PowerOfTwoNear(typical / size);
  const float unit = 1 / (size * factor);
  Floats sum{};
  Floats squares{};
  Floats reached{};
  Floats solid{};
  each_vector([&](Floats x, int64_t place) {
    x *= factor;
    Store(row + place, x);
    const Floats relative = x * unit;
    const Floats product = relative * Swapped<1>(relative);
    const Floats term = relative * Load(reach + place);
    sum += x * Swapped<1>(x);
    squares += product * product;
    reached += term * term;
    solid += Abs(relative) > 1 / kSlight ? Splat(1) : Floats{};
  });
  const auto of_pairs = [](Floats all) { return Sum((LaneNumbers() & 3) == 0 ? all : Floats{}); };
  row[count * depth] = -of_pairs(sum);
  row[(count * depth) + 1] = 1 / factor;
  const float terms = Sum(reached);
  // The three conditions that core/kernels/crossing.h lists.
  return terms >= length / 8 && of_pairs(squares) <= 8 * terms && Sum(solid) >= length / 4;
}

}  // namespace torchd::simd::TORCHD_ISA
