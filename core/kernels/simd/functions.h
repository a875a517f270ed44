// Activations on vectors. Each is within about 3e-7 of the true value, and propagates NaN.
#pragma once

#include <numbers>

#include "core/kernels/simd/vector.h"

namespace torchd::simd::TORCHD_ISA {

// The terms are given from the highest power down.
template <typename... Terms>
TORCHD_INLINE Floats Polynomial(Floats x, float highest, Terms... terms) {
  Floats sum = Splat(highest);
  ((sum = (sum * x) + terms), ...);
  return sum;
}

// exp(x) for x <= 0. It is 0 below `floor`, by default where it would be a denormal number, which
// is slow to multiply. REQUIRES: `floor` is at least -88.75.
TORCHD_INLINE Floats ExpOfNegative(Floats x, float floor = -87) {
  // Leaves an exponent in the low bits. It is 2 too large, so that it stays above zero.
  constexpr float kRounder = 0x1.8p23F + 129;
  const Floats rounded = (x * std::numbers::log2e_v<float>)+kRounder;
  const Floats rest = (x * std::numbers::log2e_v<float>)-(rounded - kRounder);
  // The polynomial nearest to 2^x / 4 between -0.5 and 0.5.
  const Floats series = Polynomial(rest, 0.00132647272F / 4, 0.00967151281F / 4, 0.0555073374F / 4,
                                   0.240222421F / 4, 0.693146978F / 4, 0.25F);
  const auto power = std::bit_cast<Floats>(std::bit_cast<Bits>(rounded) << 23U);
  return x < floor ? Floats{} : series * power;
}

// It reaches 0 where LibTorch's does, since a logarithm may follow.
TORCHD_INLINE Floats Sigmoid(Floats x) {
  const Floats small = ExpOfNegative(-Abs(x), -88.7228F);
  return (x < 0 ? small : Splat(1)) / (1 + small);
}

TORCHD_INLINE Floats Tanh(Floats x) {
  const Floats small = ExpOfNegative(-2 * Abs(x));
  const Floats far = (1 - small) / (1 + small);
  // That difference would lose the leading digits of a small result, so Taylor's series is used.
  const Floats near = x * Polynomial(x * x, 62.F / 2835, -17.F / 315, 2.F / 15, -1.F / 3, 1.F);
  return Abs(x) < 0.3F ? near : x < 0 ? -far : far;
}

// With the error function of Abramowitz and Stegun (7.1.26), as in LibTorch and oneDNN.
TORCHD_INLINE Floats Gelu(Floats x) {
  const Floats t = 1 / (1 + (0.3275911F / std::numbers::sqrt2_v<float> * Abs(x)));
  const Floats series = Polynomial(t, 1.061405429F / 2, -1.453152027F / 2, 1.421413741F / 2,
                                   -0.284496736F / 2, 0.254829592F / 2);
  const Floats tail = series * t * ExpOfNegative(-0.5F * x * x);
  return x * (x < 0 ? tail : 1 - tail);
}

template <Activation kActivation>
TORCHD_INLINE Floats Activated(Floats x) {
  using enum Activation;
  constexpr float kRoot = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
  if constexpr (kActivation == kRelu) return Max(Floats{}, x);
  if constexpr (kActivation == kRelu6) return Min(Splat(6), Max(Floats{}, x));
  if constexpr (kActivation == kHardsigmoid) return Activated<kRelu6>(x + 3) * (1.F / 6);
  if constexpr (kActivation == kHardswish) return x * Activated<kHardsigmoid>(x);
  if constexpr (kActivation == kSigmoid) return Sigmoid(x);
  if constexpr (kActivation == kSilu) return x * Sigmoid(x);
  if constexpr (kActivation == kQuickGelu) return x * Sigmoid(kQuickGeluFactor * x);
  if constexpr (kActivation == kGelu) return Gelu(x);
  if constexpr (kActivation == kGeluTanh)
    return x * Sigmoid(x * (kRoot + (kRoot * 0.044715F * x * x)));
  if constexpr (kActivation == kTanh) return Tanh(x);
  return x;
}

}  // namespace torchd::simd::TORCHD_ISA
