#pragma once

#include <cstdint>

namespace torchd {

// CLIP's quick GELU is x * sigmoid(kQuickGeluFactor * x).
inline constexpr float kQuickGeluFactor = 1.702F;

// Each propagates NaN, as LibTorch's does.
enum class Activation : uint8_t {
  kNone,
  kRelu,
  kRelu6,
  kHardsigmoid,
  kHardswish,
  kSigmoid,
  kSilu,
  kQuickGelu,
  kGelu,
  kGeluTanh,
  kTanh,
};
inline constexpr Activation kLastActivation = Activation::kTanh;

}  // namespace torchd
