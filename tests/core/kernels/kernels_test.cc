// Compares each kernel with the ATen operators that it replaces.
#include <array>
#include <cmath>
#include <optional>
#include <utility>
#include <vector>

#include "ATen/ATen.h"
#include "c10/core/InferenceMode.h"
#include "gtest/gtest.h"

#include "core/kernels/kernel_cache.h"
#include "core/kernels/layer.h"
#include "core/kernels/operators.h"
#include "core/kernels/panels.h"

namespace torchd::test {
namespace {

constexpr auto kNhwc = at::MemoryFormat::ChannelsLast;
constexpr std::array kEveryActivation = {Activation::kNone, Activation::kRelu,
                                         Activation::kGelu, Activation::kGeluTanh,
                                         Activation::kSilu, Activation::kTanh};

class KernelTest : public testing::Test {
 protected:
  KernelTest() { at::manual_seed(1); }

 private:
  const c10::InferenceMode inference_;
};

// NaN and the infinities must be in the same places. `tolerance` is relative to the largest value.
testing::AssertionResult Agrees(const at::Tensor& actual, const at::Tensor& expected,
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
at::Tensor StartingWith(float value, const at::Tensor& tensor) {
  at::Tensor copy = tensor.clone();
  copy.as_strided({}, {}).fill_(value);
  return copy;
}

at::Tensor Activated(Activation activation, const at::Tensor& x) {
  const std::array results = {x, x.relu(), at::gelu(x), at::gelu(x, "tanh"), at::silu(x), x.tanh()};
  return results.at(static_cast<size_t>(activation));
}

LinearLayer RandomLinear(int64_t inputs, int64_t outputs) {
  return {at::randn({outputs, inputs}) / std::sqrt(inputs), at::randn({outputs})};
}

ConvolutionLayer RandomConvolution(int64_t inputs, int64_t outputs, int64_t side) {
  return {.weight = at::randn({outputs, inputs, side, side}) / std::sqrt(inputs * side * side),
          .bias = at::randn({outputs}),
          .padding = {side / 2, side / 2}};
}

ConvolutionLayer RandomWinograd(int64_t inputs, int64_t outputs) {
  ConvolutionLayer layer = RandomConvolution(inputs, outputs, 3);
  layer.may_lose_zeros = true;
  return layer;
}

at::Tensor ByAten(const LinearLayer& layer, const at::Tensor& x) {
  return at::linear(x, layer.weight, layer.bias);
}

at::Tensor ByAten(const ConvolutionLayer& layer, const at::Tensor& x) {
  at::Tensor y = at::conv2d(x, layer.weight, layer.bias, layer.stride, layer.padding,
                            layer.dilation, layer.groups);
  const auto& [weight, bias, mean, variance, epsilon] = layer.norm;
  if (!mean.defined()) return y;
  return at::batch_norm(y, weight, bias, mean, variance, /*training=*/false, 0, epsilon, false);
}

template <typename Layer>
at::Tensor ByKernel(const Layer& layer, const at::Tensor& x,
                    Precision precision = Precision::kFp32) {
  return Pack(layer, {}, precision)->Run(x, {});
}

// One layer for each path through the kernels, with an input that takes the path.
template <typename Check>
void ForEachPath(Check check) {
  const auto run = [&](const char* path, const auto& layer, const at::Tensor& x) {
    SCOPED_TRACE(path);
    check(layer, x);
  };
  run("small linear", RandomLinear(7, 5), at::randn({3, 7}));
  run("linear", RandomLinear(131, 67), at::randn({3, 131}));
  run("linear in panels", RandomLinear(132, 80), at::randn({7, 132}));
  ConvolutionLayer pointwise = RandomConvolution(8, 16, 1);
  pointwise.stride = {2, 4};
  run("pointwise convolution", pointwise, at::randn({2, 8, 6, 9}));
  run("convolution", RandomConvolution(5, 7, 3), at::randn({2, 5, 6, 9}));
  run("Winograd", RandomWinograd(32, 48), at::randn({2, 32, 6, 9}));
}

TEST_F(KernelTest, LinearLayersOfOddSizes) {
  for (const auto& [inputs, outputs] : {std::pair(1, 1), {7, 5}, {131, 67}, {1031, 9}, {3, 2999}}) {
    const LinearLayer layer = RandomLinear(inputs, outputs);
    const auto packed = Pack(layer, {}, Precision::kFp32);
    for (const int64_t rows : {0, 1, 3, 128, 261}) {
      const at::Tensor x = at::randn({rows, inputs});
      EXPECT_TRUE(Agrees(packed->Run(x, {}), ByAten(layer, x))) << inputs << " inputs";
    }
  }
}

// Used directly, since a CPU with AVX-512 would not choose them.
TEST_F(KernelTest, PanelsCoverPartialTilesSlicesAndBands) {
  for (const auto& [inputs, outputs] : {std::pair(4, 16), {388, 48}, {1540, 32}}) {
    const LinearLayer layer = RandomLinear(inputs, outputs);
    const Panels panels(layer.weight, layer.bias);
    for (const int64_t rows : {1, 2, 3, 4, 5, 6, 143, 145, 301}) {
      const at::Tensor x = at::randn({rows, inputs}) * 4;
      const at::Tensor added = at::randn({rows, outputs});
      EXPECT_TRUE(Agrees(panels.Run(x, at::empty_like(added), added, {Activation::kGelu}),
                         at::gelu(ByAten(layer, x) + added)))
          << rows << " rows of " << inputs;
    }
  }
}

TEST_F(KernelTest, LinearLayersTakeAnyRankAndStrides) {
  for (const at::Tensor& weight :
       {at::randn({131, 67}).t(), at::randn({67, 262}).slice(1, 0, 262, 2)}) {
    const LinearLayer layer{weight};
    for (const at::Tensor& x : {at::randn({131}), at::randn({2, 3, 131}), at::randn({131, 5}).t(),
                                at::randn({1, 131}).expand({4, 131}), at::randn({2, 0, 131})})
      EXPECT_TRUE(Agrees(ByKernel(layer, x), ByAten(layer, x)));
  }
}

TEST_F(KernelTest, ConvolutionsOfOddSizesAndSettings) {
  const at::Tensor bias = at::randn({6});
  for (const ConvolutionLayer& layer : std::vector<ConvolutionLayer>{
           {.weight = at::randn({6, 6, 1, 1})},
           {.weight = at::randn({6, 6, 3, 2}), .bias = bias, .stride = {2, 3}, .padding = {1, 2}},
           {.weight = at::randn({6, 2, 3, 3}), .padding = {2, 0}, .dilation = {2, 1}, .groups = 3},
           {.weight = at::randn({6, 1, 5, 5}), .bias = bias, .padding = {2, 2}, .groups = 6}}) {
    const auto packed = Pack(layer, {}, Precision::kFp32);
    for (const at::Tensor& x :
         {at::randn({2, 6, 13, 7}), at::randn({1, 6, 1, 3}), at::randn({6, 5, 4}),
          at::randn({3, 6, 5, 9}).contiguous(kNhwc), at::randn({0, 6, 5, 5})})
      EXPECT_TRUE(Agrees(packed->Run(x, {}), ByAten(layer, x))) << layer.weight.sizes();
  }
}

TEST_F(KernelTest, AConvolutionAbsorbsItsBatchNorm) {
  ConvolutionLayer layer = RandomConvolution(3, 5, 3);
  const at::Tensor x = at::randn({2, 3, 7, 5});
  layer.norm = {.mean = at::randn({5}), .variance = at::rand({5}), .epsilon = 0.01};
  EXPECT_TRUE(Agrees(ByKernel(layer, x), ByAten(layer, x)));
  layer.norm.weight = at::randn({5});
  layer.norm.bias = at::randn({5});
  EXPECT_TRUE(Agrees(ByKernel(layer, x), ByAten(layer, x)));
  EXPECT_ANY_THROW(ByKernel(layer, x[0]));
}

TEST_F(KernelTest, WinogradCoversPartialTilesAndSeveralRounds) {
  for (const auto& [inputs, outputs] : {std::pair(32, 48), {512, 32}}) {
    const ConvolutionLayer layer = RandomWinograd(inputs, outputs);
    const auto packed = Pack(layer, {}, Precision::kFp32);
    Footprint footprint;
    packed->AddTo(footprint);
    ASSERT_GT(footprint.bytes(), 4 * layer.weight.nbytes()) << "the layer does not use Winograd";
    for (const at::Tensor& x : {at::randn({1, inputs, 1, 1}), at::randn({2, inputs, 4, 8}),
                                at::randn({3, inputs, 23, 25}), at::randn({0, inputs, 4, 4})})
      EXPECT_TRUE(Agrees(packed->Run(x, {}), ByAten(layer, x), 1e-4));
  }
}

TEST_F(KernelTest, AHugeValueDoesNotSpreadThroughAWinogradTile) {
  const ConvolutionLayer layer = RandomWinograd(32, 32);
  const at::Tensor x = StartingWith(1e30, at::randn({1, 32, 8, 8}));
  EXPECT_TRUE(Agrees(ByKernel(layer, x).slice(2, 2), ByAten(layer, x).slice(2, 2)));
}

TEST_F(KernelTest, EveryActivationWithAndWithoutAResidual) {
  ForEachPath([](const auto& layer, const at::Tensor& x) {
    const at::Tensor y = ByAten(layer, x);
    const at::Tensor added = at::randn_like(y);
    for (const Activation activation : kEveryActivation) {
      SCOPED_TRACE(static_cast<int>(activation));
      const auto packed = Pack(layer, {activation}, Precision::kFp32);
      EXPECT_TRUE(Agrees(packed->Run(x, {}), Activated(activation, y), 1e-4));
      // In the output's layout, in another layout, broadcast, of another dtype, and with NaN.
      for (const at::Tensor& residual :
           {y.dim() == 4 ? added.contiguous(kNhwc) : added, added.mT().contiguous().mT(), added[0],
            added.to(at::kDouble), StartingWith(NAN, added)})
        EXPECT_TRUE(Agrees(packed->Run(x, residual), Activated(activation, y + residual), 1e-4));
    }
  });
}

TEST_F(KernelTest, NoActivationHidesOrSpreadsNan) {
  ForEachPath([](const auto& layer, const at::Tensor& finite) {
    const at::Tensor x = StartingWith(NAN, finite);
    for (const Activation activation : kEveryActivation) {
      EXPECT_TRUE(Agrees(Pack(layer, {activation}, Precision::kFp32)->Run(x, {}),
                         Activated(activation, ByAten(layer, x))))
          << static_cast<int>(activation);
    }
  });
}

TEST_F(KernelTest, InfinitiesPassThroughLayers) {
  ForEachPath([](const auto& layer, const at::Tensor& finite) {
    const at::Tensor x = StartingWith(INFINITY, finite);
    EXPECT_TRUE(Agrees(ByKernel(layer, x), ByAten(layer, x)));
  });
}

TEST_F(KernelTest, LayersRefuseWhatAtenRefuses) {
  ForEachPath([](const auto& layer, const at::Tensor& x) {
    EXPECT_ANY_THROW(ByKernel(layer, x.slice(1, 1)));
    EXPECT_ANY_THROW(ByKernel(layer, x.to(at::kDouble)));
    EXPECT_ANY_THROW(ByKernel(layer, at::ones({})));
  });
}

TEST_F(KernelTest, LayersOwnTheirWeightsAndOutliveTheKernelCache) {
  ForEachPath([](const auto& layer, const at::Tensor& x) {
    const auto packed = Pack(layer, {}, Precision::kFp32);
    const at::Tensor before = packed->Run(x, {});
    layer.weight.zero_();
    layer.bias.zero_();
    ForgetKernels();
    EXPECT_TRUE(Agrees(packed->Run(x, {}), before, 0));
  });
}

void ExpectCloseIn(Precision precision, double tolerance) {
  ForEachPath([&](const auto& layer, const at::Tensor& finite) {
    const auto packed = Pack(layer, {Activation::kGelu}, precision);
    for (const at::Tensor& x :
         {finite, at::zeros_like(finite), StartingWith(NAN, finite), finite.slice(0, 0, 0)})
      EXPECT_TRUE(Agrees(packed->Run(x, {}), at::gelu(ByAten(layer, x)), tolerance));
  });
}

TEST_F(KernelTest, Int8StaysCloseToFp32) { ExpectCloseIn(Precision::kInt8, 0.03); }

TEST_F(KernelTest, Bf16StaysCloseToFp32) {
  try {
    Pack(RandomLinear(1, 1), {}, Precision::kBf16);
  } catch (const std::runtime_error& error) {
    GTEST_SKIP() << error.what();
  }
  ExpectCloseIn(Precision::kBf16, 0.02);
}

TEST_F(KernelTest, AnInt8RowDoesNotDependOnItsBatch) {
  const LinearLayer layer = RandomLinear(131, 67);
  const at::Tensor x = StartingWith(1e6, at::randn({130, 131}));
  EXPECT_TRUE(Agrees(ByKernel(layer, x, Precision::kInt8)[129],
                     ByKernel(layer, x[129], Precision::kInt8), 0));
}

TEST_F(KernelTest, MaxPoolIsExact) {
  struct Window {
    std::vector<int64_t> size, stride, padding, dilation = {1};
    bool ceil_mode = false;
  };
  const at::Tensor image = at::randn({2, 19, 7, 10}).contiguous(kNhwc);
  for (const auto& [size, stride, padding, dilation, ceil_mode] :
       std::vector<Window>{{{3}, {2}, {1}},
                           {{2, 3}, {}, {1, 0}},
                           {{1}, {3, 1}, {0}},
                           {{7, 10}, {1}, {0}},
                           {{2}, {2}, {0}, {2}},
                           {{2}, {2}, {0}, {1}, true}}) {
    for (const at::Tensor& x : {image, image.contiguous(), image[0], StartingWith(NAN, image),
                                at::full_like(image, -INFINITY), image.slice(0, 0, 0)}) {
      EXPECT_TRUE(Agrees(MaxPool(x, size, stride, padding, dilation, ceil_mode),
                         at::max_pool2d(x, size, stride, padding, dilation, ceil_mode), 0))
          << at::IntArrayRef(size);
    }
  }
  EXPECT_ANY_THROW(MaxPool(image, 11, 1, 0));
  EXPECT_ANY_THROW(MaxPool(image, 2, 1, 2));
}

testing::AssertionResult AttendsAsAten(const at::Tensor& query, const at::Tensor& key,
                                       const at::Tensor& value,
                                       const std::optional<at::Tensor>& mask = {},
                                       bool is_causal = false, std::optional<double> scale = {}) {
  return Agrees(Attention(query, key, value, mask, 0, is_causal, scale),
                at::scaled_dot_product_attention(query, key, value, mask, 0, is_causal, scale));
}

TEST_F(KernelTest, AttentionOfOddLengths) {
  for (const int64_t width : {32, 64, 24}) {
    for (const auto& [queries, keys] : {std::pair(1, 1), {5, 33}, {37, 7}, {3, 512}, {0, 4}}) {
      SCOPED_TRACE(testing::Message() << queries << " queries, " << keys << " keys");
      // With the heads interleaved, as a model's projection leaves them.
      const at::Tensor query = at::randn({2, queries, 3, width}).transpose(1, 2);
      const at::Tensor key = at::randn({2, 3, keys, width});
      const at::Tensor value = at::randn({2, keys, 3, width}).transpose(1, 2);
      EXPECT_TRUE(AttendsAsAten(query, key, value));
      EXPECT_TRUE(AttendsAsAten(query, key, value, {}, /*is_causal=*/true));
      EXPECT_TRUE(AttendsAsAten(query, key, value, {}, /*is_causal=*/false, /*scale=*/0.5));
    }
  }
}

TEST_F(KernelTest, AttentionWithMasks) {
  const at::Tensor query = at::randn({2, 3, 5, 32});
  const at::Tensor key = at::randn({2, 3, 35, 32});
  const at::Tensor value = at::randn_like(key);
  const at::Tensor allowed = at::rand({5, 35}) > 0.5;
  allowed[1].zero_();
  const at::Tensor added = at::randn({2, 3, 5, 35});
  for (const at::Tensor& mask :
       {allowed, at::rand({2, 1, 1, 35}) > 0.5, at::rand({5, 1}) > 0.5, added, added[0],
        added.masked_fill(~allowed, -INFINITY), StartingWith(NAN, added)})
    EXPECT_TRUE(AttendsAsAten(query, key, value, mask)) << mask.sizes();
  EXPECT_ANY_THROW(Attention(query, key, value, at::randn({5, 34})));
}

TEST_F(KernelTest, AttentionNeitherHidesNorSpreadsNan) {
  const at::Tensor x = at::randn({2, 3, 37, 32});
  const at::Tensor with_nan = StartingWith(NAN, x);
  EXPECT_TRUE(AttendsAsAten(with_nan, x, x));
  EXPECT_TRUE(AttendsAsAten(x, with_nan, x));
  EXPECT_TRUE(AttendsAsAten(x, x, with_nan));
}

}  // namespace
}  // namespace torchd::test
