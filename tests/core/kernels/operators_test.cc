#include "core/kernels/operators.h"

#include <cmath>
#include <optional>
#include <utility>
#include <vector>

#include "tests/core/kernels/agreement.h"

namespace torchd::test {
namespace {

// A `view` that follows an operator may rely on its strides.
testing::AssertionResult Matches(const at::Tensor& actual, const at::Tensor& expected) {
  for (int64_t i = 0; actual.sizes() == expected.sizes() && i < actual.dim(); ++i) {
    if (actual.numel() > 0 && actual.size(i) > 1 && actual.stride(i) != expected.stride(i))
      return testing::AssertionFailure()
             << "got strides " << actual.strides() << "; expected " << expected.strides();
  }
  return Agrees(actual, expected);
}

TEST_F(KernelTest, ActivationsAreAccurateOverTheirWholeRange) {
  const at::Tensor sizes = at::logspace(-30, 30, 2001);
  const at::Tensor x = at::cat({sizes, -sizes, at::linspace(-20, 20, 4001)});
  for (const Activation activation : kEveryActivation) {
    const at::Tensor exact = Activated(activation, x.to(at::kDouble));
    const at::Tensor error = (Activate(x, activation) - exact).abs() /
                             exact.abs().maximum(x.abs().clamp_max(1)).clamp_min(1e-30);
    EXPECT_LT(error.max().item<double>(), 1e-6) << static_cast<int>(activation);
  }
  const at::Tensor far = at::tensor({-80.F, -87.5F, -88.5F, -89.F});
  EXPECT_TRUE(Agrees(Activate(far, Activation::kSigmoid).log(), far.sigmoid().log()));
  const at::Tensor infinities = at::tensor({-INFINITY, INFINITY});
  for (const Activation activation : {Activation::kRelu, Activation::kRelu6, Activation::kSigmoid,
                                      Activation::kSilu, Activation::kTanh})
    EXPECT_TRUE(Agrees(Activate(infinities, activation), Activated(activation, infinities), 0));
}

TEST_F(KernelTest, ActivationsTakeAnyLayoutAndDtype) {
  const at::Tensor x = at::randn({2, 5, 3, 7});
  for (const at::Tensor& each : {x, x.contiguous(kNhwc), x.slice(3, 0, 7, 2), x.to(at::kDouble),
                                 x[0][0][0][0], x.slice(0, 0, 0), StartingWith(NAN, x)}) {
    for (const Activation activation : kEveryActivation)
      EXPECT_TRUE(Matches(Activate(each, activation), Activated(activation, each)));
  }
}

// With its dimensions in a random order in memory, and some of them stepped or broadcast.
at::Tensor InRandomLayout(at::IntArrayRef sizes) {
  const at::Tensor order = at::randperm(std::ssize(sizes));
  std::vector<int64_t> strides(sizes.size());
  int64_t span = 1;
  for (int64_t i = 0; i < order.size(0); ++i) {
    const auto dimension = order[i].item<int64_t>();
    const auto kind = at::randint(8, {}).item<int64_t>();
    span *= kind == 0 ? 2 : 1;
    strides[dimension] = kind == 1 ? 0 : span;
    span *= sizes[dimension];
  }
  return at::randn({span}).as_strided(sizes, strides);
}

TEST_F(KernelTest, CopiesOfRandomLayouts) {
  const std::vector<std::vector<int64_t>> shapes = {
      {1}, {7}, {70, 1100}, {2, 1, 33}, {1, 21, 40, 31}, {3, 4, 1, 1}, {2, 3, 4, 5, 6}};
  for (int i = 0; i < 280; ++i) {
    const at::Tensor x = InRandomLayout(shapes[i % shapes.size()]);
    const at::Tensor y = i % 3 == 0 ? x : InRandomLayout(x.sizes());
    SCOPED_TRACE(c10::str(x.sizes(), x.strides(), y.strides()));
    ASSERT_TRUE(Matches(Contiguous(x), x.contiguous()));
    ASSERT_TRUE(ContiguousOrChannelsLast(x).equal(x));
    ASSERT_TRUE(Matches(Reshape(x, {x.size(0), -1}), x.reshape({x.size(0), -1})));
    ASSERT_EQ(Reshape(x, -1).is_alias_of(x), x.reshape(-1).is_alias_of(x));
    for (int64_t dimension = -1; dimension < x.dim(); ++dimension) {
      const at::Tensor part = y.narrow(dimension, 0, (y.size(dimension) + 1) / 2);
      ASSERT_TRUE(Matches(Cat({x, part, y}, dimension), at::cat({x, part, y}, dimension)));
    }
  }
}

TEST_F(KernelTest, CopiesLeaveUnusualInputsToAten) {
  const at::Tensor x = at::randn({3, 4}).t();
  for (const at::Tensor& other : {x.to(at::kDouble), at::empty({0}), x.slice(0, 0, 0)})
    EXPECT_TRUE(Matches(Cat({x, other}, 0), at::cat({x, other}, 0)));
  EXPECT_ANY_THROW(Cat({x, x.t()}, 0));
  EXPECT_ANY_THROW(Cat({x, x[0]}, 0));
  EXPECT_ANY_THROW(Cat({x, x}, 2));
  EXPECT_ANY_THROW(Cat({x[0][0]}, 0));
  EXPECT_ANY_THROW(Reshape(x, {5, -1}));
}

TEST_F(KernelTest, UpsamplingForAReply) {
  const at::Tensor x = at::randn({2, 5, 7, 9});
  const std::array scales = {2.5, 1.3};
  for (const at::Tensor& each : {x, x.contiguous(kNhwc), x.slice(2, 0, 1), StartingWith(NAN, x)}) {
    for (const bool aligns : {false, true}) {
      for (const std::vector<int64_t>& size : {std::vector<int64_t>{56, 31}, {8, 10}, {3, 20}}) {
        EXPECT_TRUE(
            Agrees(UpsampleForReply(each, size, aligns, {}),
                   at::upsample_bilinear2d(each, size, aligns, std::nullopt, std::nullopt)));
      }
      EXPECT_TRUE(Agrees(UpsampleForReply(each, {}, aligns, scales),
                         at::upsample_bilinear2d(each, std::nullopt, aligns, scales)));
    }
  }
}

TEST_F(KernelTest, SoftmaxOfAnyWidthAndRange) {
  for (const int64_t width : {1, 7, 16, 49}) {
    const at::Tensor x = at::randn({2, 3, width});
    for (const at::Tensor& each :
         {x, x - 500, x * 100, x.transpose(0, 1), x.mT(), StartingWith(NAN, x),
          StartingWith(INFINITY, x), StartingWith(-INFINITY, x), at::full_like(x, -INFINITY)}) {
      for (const int64_t dimension : {-1, 1})
        EXPECT_TRUE(Matches(SoftmaxWeights(each, dimension), each.softmax(dimension))) << width;
    }
  }
}

TEST_F(KernelTest, NormsOfRows) {
  for (const int64_t width : {1, 7, 96, 2500}) {
    const at::Tensor weight = at::randn({width});
    const at::Tensor bias = at::randn({width});
    const at::Tensor x = at::randn({2, 19, width});
    for (const at::Tensor& each :
         {x, x.mT().contiguous().mT(), x.transpose(0, 1), x + 3, at::full_like(x, 0.1), x[0][0],
          StartingWith(NAN, x), x.slice(0, 0, 0)}) {
      EXPECT_TRUE(Matches(LayerNorm(each, width, weight, bias, 1e-5),
                          at::layer_norm(each, width, weight, bias)))
          << width;
      EXPECT_TRUE(
          Matches(LayerNorm(each, width, {}, {}, 0.1), at::layer_norm(each, width, {}, {}, 0.1)));
      EXPECT_TRUE(Agrees(RmsNorm(each, weight, 1e-6), at::rms_norm(each, width, weight, 1e-6)));
    }
    EXPECT_TRUE(Matches(LayerNorm(x, {19, width}, {}, {}, 1e-5), at::layer_norm(x, {19, width})));
    EXPECT_ANY_THROW(LayerNorm(x, width + 1, {}, {}, 1e-5));
    EXPECT_ANY_THROW(LayerNorm(x, width, at::ones({width + 1}), {}, 1e-5));
  }
}

TEST_F(KernelTest, BatchNormJoinsItsParts) {
  const at::Tensor statistics = at::rand({4, 23}) + 0.1;
  const auto [weight, bias, mean, variance] =
      std::array{statistics[0], statistics[1], statistics[2], statistics[3]};
  const at::Tensor x = at::randn({2, 23, 5, 3}).contiguous(kNhwc);
  const at::Tensor first = x.slice(1, 0, 4).contiguous(kNhwc);
  const at::Tensor rest = x.slice(1, 4).contiguous(kNhwc);
  for (const std::vector<at::Tensor>& parts :
       std::vector<std::vector<at::Tensor>>{{x},
                                            {x.contiguous()},
                                            {first, rest},
                                            {first, rest.contiguous()},
                                            {at::randn({6, 23})},
                                            {at::randn({6, 23, 2})}}) {
    EXPECT_TRUE(Matches(
        BatchNorm(parts, weight, bias, mean, variance, 0.01, Activation::kRelu),
        at::batch_norm(at::cat(parts, 1), weight, bias, mean, variance, false, 0, 0.01, false)
            .relu()));
  }
  EXPECT_ANY_THROW(
      BatchNorm({first, first}, weight, bias, mean, variance, 0.01, Activation::kNone));
  EXPECT_ANY_THROW(
      BatchNorm({first, rest.slice(0, 1)}, weight, bias, mean, variance, 0.01, Activation::kNone));
}

TEST_F(KernelTest, GroupNormKeepsTheVarianceOfANearlyFlatImage) {
  const at::Tensor weight = at::randn({24});
  const at::Tensor noise = at::randn({2, 24, 31, 33}).contiguous(kNhwc);
  for (const int64_t groups : {1, 3, 24}) {
    for (const at::Tensor& x : {noise, noise.contiguous(), noise.flatten(2), (noise / 100) + 10}) {
      const at::Tensor exact = at::group_norm(x.to(at::kDouble), groups, weight.to(at::kDouble));
      EXPECT_TRUE(Agrees(GroupNorm(x, groups, weight, {}, 1e-5, Activation::kSilu),
                         at::silu(exact).to(at::kFloat), x.mean().item<float>() > 1 ? 3e-4 : 1e-5));
    }
  }
  EXPECT_ANY_THROW(GroupNorm(noise, 5, {}, {}, 1e-5, Activation::kNone));
}

TEST_F(KernelTest, MeansOfImages) {
  const at::Tensor image = at::randn({2, 19, 33, 10}).contiguous(kNhwc);
  for (const at::Tensor& x :
       {image, image.contiguous(), image.slice(2, 0, 5), StartingWith(NAN, image)}) {
    for (const int64_t side : {1, 2})
      EXPECT_TRUE(
          Matches(AdaptiveAveragePool(x, {side, side}), at::adaptive_avg_pool2d(x, {side, side})));
    for (const std::vector<int64_t>& dimensions : {std::vector<int64_t>{2, 3}, {-1, -2}, {1, 2}}) {
      for (const bool keeps : {false, true})
        EXPECT_TRUE(Matches(Mean(x, dimensions, keeps, {}), x.mean(dimensions, keeps)));
    }
  }
}

TEST_F(KernelTest, ProductsOfTensorsThatAreNotPacked) {
  for (const auto& [rows, depth, columns] : {std::array<int64_t, 3>{1, 9, 5},
                                             {3, 700, 401},
                                             {5, 1, 4},
                                             {27, 64, 27},
                                             {250, 300, 70},
                                             {0, 4, 4},
                                             {4, 0, 4}}) {
    const at::Tensor left = at::randn({2, 1, rows, depth});
    const at::Tensor right = at::randn({3, depth, columns});
    const auto flipped = [](const at::Tensor& x) { return x.mT().contiguous().mT(); };
    for (const at::Tensor& a : {left, flipped(left), left[0][0]}) {
      for (const at::Tensor& b : {right, flipped(right), right[0],
                                  right.permute({1, 2, 0}).contiguous().permute({2, 0, 1})})
        EXPECT_TRUE(Matches(MatMul(a, b), at::matmul(a, b))) << a.sizes() << b.sizes();
      const at::Tensor weight = right[0].t().contiguous();
      const at::Tensor bias = at::randn({columns});
      EXPECT_TRUE(Agrees(Linear(a, weight, bias), at::linear(a, weight, bias)));
    }
  }
  EXPECT_ANY_THROW(MatMul(at::ones({5, 6}), at::ones({5, 6})));
  EXPECT_ANY_THROW(MatMul(at::ones({2, 5, 6}), at::ones({3, 6, 5})));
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
                           {{2}, {2}, {0}, {1}, true},
                           {{3}, {2}, {1}, {1}, true}}) {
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
  const bool has_groups = query.size(-3) != key.size(-3);
  return Matches(
      Attention(query, key, value, mask, 0, is_causal, scale, has_groups),
      at::scaled_dot_product_attention(query, key, value, mask, 0, is_causal, scale, has_groups));
}

TEST_F(KernelTest, AttentionOfOddLengths) {
  for (const int64_t width : {32, 64, 24, 3, 136}) {
    for (const auto& [queries, keys] :
         {std::pair(1, 1), {5, 33}, {37, 7}, {3, 512}, {50, 601}, {0, 4}}) {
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

TEST_F(KernelTest, AttentionInBf16StaysCloseToFp32) {
  if (!CpuSupports(Precision::kBf16)) GTEST_SKIP() << "this CPU has no bf16 instructions";
  for (const auto& [width, keys] : {std::pair(64, 64), {33, 301}, {1, 3}}) {
    const at::Tensor x = at::randn({3, 2, 2, keys, width});
    for (const bool is_causal : {false, true}) {
      const at::Tensor exact = at::scaled_dot_product_attention(x[0], x[1], x[2], {}, 0, is_causal);
      const at::Tensor near =
          Attention(x[0], x[1], x[2], {}, 0, is_causal, {}, false, Precision::kBf16);
      EXPECT_TRUE(Agrees(near, exact, 0.02));
      EXPECT_FALSE(Agrees(near, exact));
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

TEST_F(KernelTest, AttentionWithSharedKeysNarrowValuesAndOtherRanks) {
  const at::Tensor query = at::randn({2, 9, 6, 16}).transpose(1, 2);
  const at::Tensor key = at::randn({2, 6, 11, 16});
  EXPECT_TRUE(AttendsAsAten(query, key.slice(1, 0, 2), key.slice(1, 2, 4)));
  EXPECT_TRUE(AttendsAsAten(query, key, key.slice(3, 0, 5)));
  // At this rank, LibTorch 2.11's output is contiguous whatever the query's layout.
  EXPECT_TRUE(AttendsAsAten(query[0].contiguous(), key[0], key[1]));
  EXPECT_TRUE(AttendsAsAten(query.unsqueeze(1), key.unsqueeze(1), key.unsqueeze(1)));
  EXPECT_ANY_THROW(Attention(query, key.slice(1, 0, 2), key.slice(1, 2, 4), {}));
}

TEST_F(KernelTest, ExplicitAttentionGivesNanWhereEveryKeyIsMasked) {
  const at::Tensor query = at::randn({2, 3, 5, 32});
  const at::Tensor key = at::randn({2, 3, 35, 32}).mT();
  const at::Tensor value = at::randn({2, 3, 35, 20});
  const at::Tensor added = at::randn({3, 5, 35});
  added[0][1].fill_(-INFINITY);
  for (const at::Tensor& each_key : {key, key.contiguous(), key[0]}) {
    for (const at::Tensor& mask : {added, added[0][0], at::randn({4, 1, 1, 1, 35})}) {
      EXPECT_TRUE(Matches(ExplicitAttention(query, each_key, value, mask, 0.3),
                          ((query.matmul(each_key) * 0.3) + mask).softmax(-1).matmul(value)));
    }
  }
}

}  // namespace
}  // namespace torchd::test
