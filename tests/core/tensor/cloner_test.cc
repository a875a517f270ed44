#include "core/tensor/cloner.h"

#include <array>
#include <thread>
#include <vector>

#include "ATen/ops/arange.h"
#include "ATen/ops/from_blob.h"

#include "core/tensor/clone.h"
#include "core/tensor/scope.h"
#include "tests/support/testing.h"

namespace torchd::test {
namespace {

at::Tensor Numbers() { return at::arange(6, at::kFloat).reshape({2, 3}); }

TEST(TensorClonerTest, SharesMemoryUntilAWriteWhichReachesOnlyTheClonesViews) {
  const at::Tensor source = Numbers();
  TensorCloner cloner;
  const at::Tensor clone = cloner.Clone(source);
  const at::Tensor column = cloner.Clone(source.t()[1]);
  EXPECT_TRUE(cloner.Clone(source).is_same(clone));
  EXPECT_EQ(clone.const_data_ptr(), source.const_data_ptr());
  clone.add_(10);
  EXPECT_TRUE(column.equal(Numbers().t()[1].add(10)));
  EXPECT_TRUE(source.equal(Numbers()));
}

TEST(TensorClonerTest, AParametersCloneIsALeafThatRequiresGrad) {
  const at::Tensor clone = TensorCloner().Clone(Numbers().requires_grad_());
  EXPECT_TRUE(clone.requires_grad());
  EXPECT_TRUE(clone.is_leaf());
}

TEST(TensorClonerTest, CopiesMemoryThatItCannotShare) {
  std::array<float, 2> memory = {1, 2};
  const at::Tensor clone = TensorCloner().Clone(at::from_blob(memory.data(), {2}));
  memory[1] = 5;
  EXPECT_EQ(clone[1].item<float>(), 2);
}

TEST(TensorClonerTest, TheCopyThatAWriteMakesJoinsNoScope) {
  const at::Tensor source = Numbers();
  const at::Tensor clone = TensorCloner().Clone(source);
  Scope scope;
  clone.zero_();
  EXPECT_EQ(scope.End().escaped_bytes, 0U);
}

TEST(TensorClonerTest, ClonesCanWriteAndDieTogetherWhileTheSourceLives) {
  const at::Tensor source = Numbers();
  TensorCloner().Clone(source);
  {
    std::vector<std::jthread> threads(4);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        for (int round = 0; round < 5000; ++round)
          ASSERT_EQ(TensorCloner().Clone(source).add_(1).sum().item<float>(), 21);
      });
    }
  }
  EXPECT_TRUE(source.equal(Numbers()));
}

TEST(CloneTensorTest, KeepsStridesAndPassesGradientsBack) {
  const at::Tensor leaf = Numbers().requires_grad_();
  for (const at::Tensor& source :
       {leaf, leaf.t(), leaf.slice(1, 1, 3), leaf[1].expand({4, 3}), leaf.slice(1, 0, 0)}) {
    const at::Tensor clone = CloneTensor(source);
    EXPECT_TRUE(clone.equal(source));
    EXPECT_EQ(clone.strides(), source.strides());
    EXPECT_FALSE(clone.is_alias_of(source));
    const auto gradient = [&](const at::Tensor& result) {
      leaf.mutable_grad().reset();
      result.square().sum().backward();
      return leaf.grad();
    };
    EXPECT_TRUE(gradient(clone).equal(gradient(source)));
  }
}

TEST(WriteDetectorTest, TellsARealCopyFromAWrite) {
  TensorCloner cloner;
  const at::Tensor clone = cloner.Clone(Numbers());
  const WriteDetector detector(cloner);
  auto* data = clone.mutable_data_ptr<float>();
  EXPECT_FALSE(detector.Written());
  data[5] = -1;
  EXPECT_TRUE(detector.Written());
}

}  // namespace
}  // namespace torchd::test
