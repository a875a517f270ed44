#include <array>
#include <cmath>
#include <random>
#include <utility>
#include <vector>

#include "core/kernels/cpu.h"
#include "core/kernels/layer.h"
#include "core/kernels/recurrent.h"
#include "core/kernels/tensors.h"
#include "core/kernels/weights.h"
#include "tests/core/kernels/agreement.h"

namespace torchd::test {
namespace {

Precision Int8() {
  if (!CpuSupports(Precision::kInt8)) return Precision::kInt7;
  return CpuSupports(Precision::kBf16) ? Precision::kInt8 : Precision::kInt8WithoutBf16;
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
  const auto used = [&](at::IntArrayRef pair) { return pair.slice(4 - layer.weight.dim()); };
  const bool is_batched = x.dim() == layer.weight.dim();
  at::Tensor y = is_batched ? x : x.unsqueeze(0);
  if (!layer.is_transposed) y = at::constant_pad_nd(y, {0, layer.extra[1], 0, layer.extra[0]});
  y = at::convolution(y, layer.weight, layer.bias, used(layer.stride), used(layer.padding),
                      used(layer.dilation), layer.is_transposed, used(layer.extra), layer.groups);
  if (!is_batched) y = y[0];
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
  run("linear in slices", RandomLinear(1100, 80), at::randn({7, 1100}));
  run("crossed linear", RandomLinear(1040, 208), at::randn({37, 1040}));
  ConvolutionLayer pointwise = RandomConvolution(40, 32, 1);
  pointwise.stride = {2, 4};
  run("pointwise convolution", pointwise, at::randn({2, 40, 6, 9}));
  run("convolution of few channels", RandomConvolution(5, 7, 3), at::randn({2, 5, 6, 9}));
  run("convolution", RandomConvolution(65, 33, 3), at::randn({2, 65, 6, 9}));
  run("crossed convolution", RandomConvolution(80, 192, 3), at::randn({2, 80, 6, 9}));
  run("Winograd", RandomWinograd(32, 48), at::randn({2, 32, 12, 15}));
  run("depthwise",
      ConvolutionLayer{at::randn({19, 1, 3, 3}), at::randn({19}), {1, 1}, {1, 1}, {1, 1}, 19},
      at::randn({2, 19, 6, 9}));
  ConvolutionLayer transposed = RandomConvolution(32, 32, 3);
  transposed.stride = {2, 2};
  transposed.is_transposed = true;
  run("transposed", transposed, at::randn({2, 32, 3, 4}));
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

TEST_F(KernelTest, LinearLayersCoverPartialTilesSlicesAndBands) {
  for (const auto& [inputs, outputs] : {std::pair(4, 16), {388, 48}, {1540, 24}, {33, 136}}) {
    const LinearLayer layer = RandomLinear(inputs, outputs);
    const auto packed = Pack(layer, {Activation::kGelu}, Precision::kFp32);
    for (const int64_t rows : {1, 2, 3, 4, 5, 6, 7, 8, 9, 143, 145, 301}) {
      const at::Tensor x = at::randn({rows, inputs}) * 4;
      const at::Tensor added = at::randn({rows, outputs});
      EXPECT_TRUE(Agrees(packed->Run(x, added), at::gelu(ByAten(layer, x) + added)))
          << rows << " rows of " << inputs;
    }
  }
}

TEST_F(KernelTest, PackedLayersTakeNoMoreMemoryThanPlainOnes) {
  ForEachPath([](const auto& layer, const at::Tensor& /*x*/) {
    Footprint footprint;
    Pack(layer, {}, Precision::kFp32)->AddTo(footprint);
    EXPECT_LE(footprint.bytes(), layer.weight.nbytes() + layer.bias.nbytes() + 256);
  });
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

TEST_F(KernelTest, ConvolutionsInThreeDimensions) {
  for (const ConvolutionLayer& layer : std::vector<ConvolutionLayer>{
           {.weight = at::randn({33, 40, 3, 3, 3}),
            .padding = {1, 1},
            .may_lose_zeros = true,
            .depth = {.padding = 1}},
           {.weight = at::randn({32, 32, 1, 1, 1}), .stride = {2, 2}, .depth = {.stride = 2}},
           {.weight = at::randn({9, 3, 2, 3, 5}),
            .bias = at::randn({9}),
            .stride = {1, 2},
            .padding = {0, 2},
            .depth = {.stride = 2, .padding = 3, .dilation = 3}}}) {
    const auto exact = [&](const at::Tensor& x) {
      const auto [stride, padding, dilation] = layer.depth;
      return at::conv3d(x, layer.weight, layer.bias, {stride, layer.stride[0], layer.stride[1]},
                        {padding, layer.padding[0], layer.padding[1]}, {dilation, 1, 1});
    };
    const auto packed = Pack(layer, {Activation::kRelu}, Precision::kFp32);
    const at::Tensor x = at::randn({2, layer.weight.size(1), 5, 9, 7});
    for (const at::Tensor& each : {x, x.contiguous(at::MemoryFormat::ChannelsLast3d), x[0],
                                   x.slice(2, 0, 1), x.slice(0, 0, 0)}) {
      const at::Tensor residual = packed->Run(each, {});
      EXPECT_TRUE(Agrees(residual, exact(each).relu())) << layer.weight.sizes() << each.sizes();
      EXPECT_TRUE(Agrees(packed->Run(each, residual), (exact(each) + residual).relu()));
    }
    EXPECT_TRUE(Agrees(ByKernel(layer, x, Int8()), exact(x), 0.03));
  }
  const ConvolutionLayer deep{.weight = at::randn({2, 2, 3, 1, 1})};
  EXPECT_ANY_THROW(ByKernel(deep, at::randn({1, 2, 2, 4, 4})));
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

class RandomSettings {
 public:
  int64_t Between(int64_t least, int64_t most) {
    return std::uniform_int_distribution(least, most)(bits_);
  }
  int64_t OneOf(const std::vector<int64_t>& choices) {
    return choices[Between(0, std::ssize(choices) - 1)];
  }

  // A layer, and an input that is large enough for it.
  std::pair<ConvolutionLayer, at::Tensor> Convolution() {
    ConvolutionLayer layer{.is_transposed = Between(0, 4) == 0, .may_lose_zeros = true};
    layer.groups = layer.is_transposed ? 1 : OneOf({1, 1, 1, 3, 21});
    const int64_t inputs = layer.groups == 21 ? 1 : OneOf({1, 3, 16, 37, 70});
    const int64_t outputs =
        layer.groups * (layer.groups == 21 ? OneOf({1, 1, 2}) : OneOf({1, 7, 32, 75}));
    std::vector<int64_t> weight = {outputs, inputs};
    if (layer.is_transposed) std::swap(weight[0], weight[1]);
    std::vector<int64_t> input = {Between(1, 2), inputs * layer.groups};
    for (int64_t axis = Between(0, 3) == 0 ? 1 : 0; axis < 2; ++axis) {
      const int64_t size = weight.emplace_back(OneOf({1, 2, 3, 3, 3, 5, 7}));
      const int64_t stride = layer.stride[axis] =
          std::min(OneOf({1, 1, 2, 3}), layer.is_transposed ? size : 3);
      layer.dilation[axis] = layer.is_transposed ? 1 : OneOf({1, 1, 1, 4});
      const int64_t reach = (layer.dilation[axis] * (size - 1)) + 1;
      layer.padding[axis] = Between(0, layer.is_transposed ? (size - 1) / 2 : reach);
      layer.extra[axis] = Between(0, layer.is_transposed ? stride - 1 : 1);
      input.push_back(std::max<int64_t>(1, reach - (2 * layer.padding[axis])) + Between(0, 15));
    }
    layer.weight = at::randn(weight);
    if (Between(0, 1) == 0) layer.bias = at::randn({outputs});
    const at::Tensor x = at::randn(input);
    return {layer, Between(0, 1) == 0 ? x : x.movedim(1, -1).contiguous().movedim(-1, 1)};
  }

 private:
  std::mt19937 bits_{1};  // NOLINT(bugprone-random-generator-seed)
};

TEST_F(KernelTest, ConvolutionsOfRandomKindsInEachPrecision) {
  RandomSettings settings;
  for (int i = 0; i < 300; ++i) {
    const auto [layer, x] = settings.Convolution();
    SCOPED_TRACE(c10::str("case ", i, ": ", layer.weight.sizes(), " on ", x.sizes()));
    ASSERT_TRUE(CanPack(layer));
    const at::Tensor expected = ByAten(layer, x);
    ASSERT_TRUE(Agrees(ByKernel(layer, x), expected));
    ASSERT_TRUE(Agrees(ByKernel(layer, x, Int8()), expected, 0.03));
    if (CpuSupports(Precision::kBf16)) {
      ASSERT_TRUE(Agrees(ByKernel(layer, x, Precision::kBf16), expected, 0.01));
    }
  }
}

TEST_F(KernelTest, WinogradCoversPartialTilesAndSeveralRounds) {
  for (const auto& [inputs, outputs] : {std::pair(32, 48), {531, 75}}) {
    ConvolutionLayer layer = RandomWinograd(inputs, outputs);
    const auto packed = Pack(layer, {}, Precision::kFp32);
    layer.may_lose_zeros = false;
    for (const at::Tensor& x : {at::randn({1, inputs, 12, 15}), at::randn({3, inputs, 23, 25})}) {
      EXPECT_TRUE(Agrees(packed->Run(x, {}), ByAten(layer, x)));
      EXPECT_FALSE(packed->Run(x, {}).equal(ByKernel(layer, x)))
          << "Winograd's method was not used";
    }
    for (const at::Tensor& x : {at::randn({1, inputs, 1, 1}), at::randn({0, inputs, 4, 4})})
      EXPECT_TRUE(Agrees(packed->Run(x, {}), ByAten(layer, x)));
  }
}

TEST_F(KernelTest, AHugeValueDoesNotSpreadThroughAWinogradTile) {
  const ConvolutionLayer layer = RandomWinograd(32, 32);
  const at::Tensor x = StartingWith(1e30, at::randn({1, 32, 16, 16}));
  EXPECT_TRUE(Agrees(ByKernel(layer, x).slice(2, 2), ByAten(layer, x).slice(2, 2)));
}

// The largest error of any output, relative to the root of the sum of its terms' squares.
double WorstErrorOf(const at::Tensor& weight, const at::Tensor& x) {
  const at::Tensor wide_weight = weight.to(at::kDouble);
  const at::Tensor wide_x = x.to(at::kDouble);
  const at::Tensor errors =
      (ByKernel(LinearLayer{weight}, x) - at::linear(wide_x, wide_weight)).abs();
  const at::Tensor sizes = at::linear(wide_x.square(), wide_weight.square()).sqrt();
  return (errors / (sizes + 1e-300)).max().item<double>();
}

TEST_F(KernelTest, CrossingCoversPartialTilesSlicesAndBands) {
  if (!HasSpareAdders()) GTEST_SKIP() << "this CPU would not gain";
  for (const auto& [inputs, outputs] : {std::pair(96, 192), {528, 201}, {1552, 320}}) {
    const LinearLayer layer = RandomLinear(inputs, outputs);
    const auto packed = Pack(layer, {}, Precision::kFp32);
    for (const int64_t rows : {32, 33, 34, 35, 36, 145, 301}) {
      const at::Tensor x = at::randn({rows, inputs});
      x.slice(0, 1, rows, 3).slice(1, 8).zero_();  // these rows are multiplied directly
      const at::Tensor y = packed->Run(x, {});
      EXPECT_TRUE(Agrees(y, ByAten(layer, x))) << rows << " rows of " << inputs;
      EXPECT_FALSE(y[0].equal(packed->Run(x[0], {}))) << "the row was not crossed";
    }
  }
}

TEST_F(KernelTest, EachOutputIsAccurateHoweverTheOperandsAreScaled) {
  const auto scaled = [](at::Tensor matrix, double factor, int64_t rows, int64_t columns) {
    matrix = matrix.clone();
    matrix.slice(0, 0, rows).slice(1, 0, columns).mul_(factor);
    return matrix;
  };
  const at::Tensor weight = at::randn({192, 512});
  const at::Tensor x = at::randn({32, 512});
  for (const int64_t columns : {1, 2, 50, 128, 400, 512}) {
    for (const double large : {1.0, 20.0, 300.0, 1e9, 1e25}) {
      for (const double small : {0.0, 1e-9, 0.04, 1.0, 6.0, 300.0}) {
        SCOPED_TRACE(c10::str(columns, " inputs times ", large, ", with weights times ", small));
        for (const int64_t outputs : {1, 192}) {
          EXPECT_LT(
              WorstErrorOf(scaled(weight, small, outputs, columns), scaled(x, large, 16, columns)),
              1e-4);
        }
      }
    }
  }
  for (const at::Tensor& other :
       {x * 1e-30, x.relu(), x + 1000, x * 0, at::eye(512), x.exp().pow(3)})
    EXPECT_LT(WorstErrorOf(weight, other), 1e-4);
}

TEST_F(KernelTest, LargeFeaturesWithSmallWeightsCostLittleAccuracy) {
  for (const int64_t features : {1, 2, 8, 50}) {
    for (const double size : {3.0, 10.0, 30.0, 100.0, 400.0}) {
      const at::Tensor weight = at::randn({256, 512});
      const at::Tensor x = at::randn({64, 512});
      x.slice(1, 0, features).mul_(0.3).add_(1).mul_(size);
      weight.slice(1, 0, features).div_(size);
      // Eight rows are too few to be crossed.
      EXPECT_LT(WorstErrorOf(weight, x), 8 * WorstErrorOf(weight, x.slice(0, 0, 8)))
          << features << " features of " << size;
    }
  }
}

TEST_F(KernelTest, SumsOfIntegersAreExact) {
  for (const auto& [most_weight, most_input] : {std::pair(1, 4000), {1000, 4}, {30000, 2}}) {
    const LinearLayer layer{at::randint(1, most_weight + 1, {192, 512}, at::kFloat)};
    const at::Tensor x = at::randint(-most_input, most_input, {32, 512}, at::kFloat);
    EXPECT_TRUE(Agrees(ByKernel(layer, x), ByAten(layer, x), 0));
  }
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

TEST_F(KernelTest, LayersOwnTheirWeights) {
  ForEachPath([](const auto& layer, const at::Tensor& x) {
    const auto packed = Pack(layer, {}, Precision::kFp32);
    const at::Tensor before = packed->Run(x, {});
    layer.weight.zero_();
    layer.bias.zero_();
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

TEST_F(KernelTest, Int8StaysCloseToFp32) { ExpectCloseIn(Int8(), 0.03); }

TEST_F(KernelTest, Bf16StaysCloseToFp32) {
  if (!CpuSupports(Precision::kBf16)) GTEST_SKIP() << "this CPU has no bf16 instructions";
  ExpectCloseIn(Precision::kBf16, 0.02);
}

// Used directly, since only a CPU with AMX would choose it.
TEST_F(KernelTest, OneDnnMultipliesInBf16) {
  if (!CpuSupports(Precision::kBf16)) GTEST_SKIP() << "this CPU has no bf16 instructions";
  const ConvolutionLayer layer = RandomConvolution(33, 40, 3);
  const auto weights = PackForOneDnn(layer.weight.permute({0, 2, 3, 1}).flatten(1, 2));
  for (const int64_t side : {1, 5, 17}) {
    const at::Tensor x = at::randn({2, 33, side, side}).contiguous(kNhwc);
    const at::Tensor y = at::empty({2, 40, side, side}, at::kFloat, kNhwc);
    simd::Windows windows = WindowsBetween(x, y);
    windows.down.size = windows.across.size = 3;
    windows.down.padding = windows.across.padding = 1;
    weights->Multiply(
        FloatsOf(x), windows,
        {y.mutable_data_ptr<float>(), nullptr, nullptr, FloatsOf(layer.bias), Activation::kRelu});
    EXPECT_TRUE(Agrees(y, ByAten(layer, x).relu(), 0.01));
  }
}

TEST_F(KernelTest, AnOutlierCostsInt8LittleAccuracy) {
  const LinearLayer layer = RandomLinear(384, 64);
  layer.weight.select(1, 0).zero_();
  const at::Tensor x = StartingWith(100, at::randn({1, 384}));
  EXPECT_TRUE(Agrees(ByKernel(layer, x, Int8()), ByAten(layer, x), 0.06));
}

TEST_F(KernelTest, AnInt8RowDoesNotDependOnItsBatch) {
  const LinearLayer layer = RandomLinear(131, 67);
  const at::Tensor x = StartingWith(1e6, at::randn({130, 131}));
  EXPECT_TRUE(Agrees(ByKernel(layer, x, Int8())[129], ByKernel(layer, x[129], Int8()), 0));
}

TEST_F(KernelTest, RecurrencesOfEachKind) {
  constexpr int64_t kWidth = 21;
  for (const int64_t states : {1, 2}) {
    for (const int64_t directions : {1, 2}) {
      std::vector<at::Tensor> weights;
      std::vector<std::unique_ptr<const PackedLayer>> owned;
      std::vector<const PackedLayer*> layers;
      for (int64_t pass = 0; pass < 2 * directions; ++pass) {
        const int64_t gates = (states + 2) * kWidth;
        const LinearLayer on_input =
            RandomLinear(pass < directions ? 10 : directions * kWidth, gates);
        const LinearLayer on_hidden = RandomLinear(kWidth, gates);
        weights.insert(weights.end(),
                       {on_input.weight, on_hidden.weight, on_input.bias, on_hidden.bias});
        for (const LinearLayer& layer : {on_input, on_hidden})
          layers.push_back(owned.emplace_back(Pack(layer, {}, Precision::kFp32)).get());
      }
      const Recurrence recurrence{layers, directions, kWidth};
      const std::vector<at::Tensor> state = at::randn({states, 2 * directions, 3, kWidth}).unbind();
      const auto expect = [&](const std::vector<at::Tensor>& actual, const auto& expected) {
        const auto all =
            std::apply([](const auto&... each) { return std::vector{each...}; }, expected);
        ASSERT_EQ(actual.size(), all.size());
        for (size_t i = 0; i < all.size(); ++i) EXPECT_TRUE(Agrees(actual[i], all[i])) << i;
      };
      const bool both = directions == 2;
      const at::Tensor x = at::randn({3, 3, 10});
      const at::Tensor counts = at::tensor({3, 3, 2, 1}, at::kLong);
      const at::Tensor data = x.flatten(0, 1);
      for (const bool is_batch_first : {false, true}) {
        const auto actual = RunRecurrence(recurrence, x, state, is_batch_first);
        states == 2
            ? expect(actual, at::lstm(x, state, weights, true, 2, 0, false, both, is_batch_first))
            : expect(actual,
                     at::gru(x, state[0], weights, true, 2, 0, false, both, is_batch_first));
      }
      const auto actual = RunRecurrence(recurrence, data, counts, state);
      states == 2
          ? expect(actual, at::lstm(data, counts, state, weights, true, 2, 0, false, both))
          : expect(actual, at::gru(data, counts, state[0], weights, true, 2, 0, false, both));
      EXPECT_ANY_THROW(RunRecurrence(recurrence, x.slice(1, 1), state, false));
      EXPECT_ANY_THROW(RunRecurrence(recurrence, x.slice(2, 1), state, false));
      EXPECT_ANY_THROW(RunRecurrence(recurrence, x.slice(0, 0, 0), state, false));
      EXPECT_ANY_THROW(RunRecurrence(recurrence, data.slice(0, 1), counts, state));
      EXPECT_ANY_THROW(RunRecurrence(recurrence, data, at::tensor({3, 4, 2}, at::kLong), state));
    }
  }
}

}  // namespace
}  // namespace torchd::test
