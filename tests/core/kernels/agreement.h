// Compares a kernel's results with those of the ATen operators that it replaces.
#pragma once

#include <array>

#include "ATen/ATen.h"
#include "c10/core/InferenceMode.h"
#include "gtest/gtest.h"

#include "core/kernels/activation.h"

namespace torchd::test {

inline constexpr auto kNhwc = at::MemoryFormat::ChannelsLast;
inline constexpr std::array kEveryActivation = {
    Activation::kNone,      Activation::kRelu,     Activation::kRelu6, Activation::kHardsigmoid,
    Activation::kHardswish, Activation::kSigmoid,  Activation::kSilu,  Activation::kQuickGelu,
    Activation::kGelu,      Activation::kGeluTanh, Activation::kTanh};

class KernelTest : public testing::Test {
 protected:
  KernelTest() { at::manual_seed(1); }

 private:
  const c10::InferenceMode inference_;
};

// NaN and the infinities must be in the same places. `tolerance` is relative to the largest value.
inline testing::AssertionResult Agrees(const at::Tensor& actual, const at::Tensor& expected,
                                       double tolerance = 1e-5) {
  if (actual.sizes() != expected.sizes() || actual.dtype() != expected.dtype()) {
    return testing::AssertionFailure() << "got " << actual.dtype() << actual.sizes()
                                       << "; expected " << expected.dtype() << expected.sizes();
  }
  if (expected.numel() == 0) return testing::AssertionSuccess();
  const auto scale = expected.abs().nan_to_num(0, 0, 0).max().item<double>();
  const at::Tensor wrong = ~actual.isclose(expected, 0, tolerance * scale, /*equal_nan=*/true);
  if (!wrong.any().item<bool>()) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << wrong.sum().item<int64_t>() << " of " << expected.sizes() << " differ; the first is "
         << actual.masked_select(wrong)[0].item<double>() << ", not "
         << expected.masked_select(wrong)[0].item<double>();
}

// A copy with `value` in place of the first element.
inline at::Tensor StartingWith(float value, const at::Tensor& tensor) {
  at::Tensor copy = tensor.clone();
  copy.as_strided({}, {}).fill_(value);
  return copy;
}

inline at::Tensor Activated(Activation activation, const at::Tensor& x) {
  const std::array results = {x,
                              x.relu(),
                              at::relu6(x),
                              at::hardsigmoid(x),
                              at::hardswish(x),
                              x.sigmoid(),
                              at::silu(x),
                              x * (1.702 * x).sigmoid(),
                              at::gelu(x),
                              at::gelu(x, "tanh"),
                              x.tanh()};
  return results.at(static_cast<size_t>(activation));
}

}  // namespace torchd::test
