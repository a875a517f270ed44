#include "core/tensor/scope.h"

#include <array>
#include <thread>

#include "torch/nn/module.h"

#include "core/tensor/buffer_pool.h"
#include "core/tensor/counters.h"
#include "core/tensor/parameter.h"
#include "tests/support/testing.h"

namespace torchd::test {
namespace {

using enum ScopeEvent;

at::Tensor Buffer(int64_t bytes = 100) { return at::empty({bytes}, at::kByte); }

class ScopeTest : public testing::Test {
 protected:
  // Exactly these events have happened on this thread since the last check.
  testing::AssertionResult Counted(std::initializer_list<ScopeEvent> events) {
    ScopeCounters expected;
    for (const ScopeEvent event : events) ++expected.counts[static_cast<size_t>(event)];
    const ScopeCounters now = ThreadScopeCounters();
    const ScopeCounters counted = now - std::exchange(last_, now);
    return testing::AssertionResult(counted.counts == expected.counts)
           << testing::PrintToString(counted.counts);
  }

 private:
  ScopeCounters last_ = ThreadScopeCounters();
};

TEST_F(ScopeTest, CountsBuffersAndNotHandles) {
  {
    const Scope scope;
    const at::Tensor tensor = Buffer();
    const at::Tensor view = tensor.narrow(0, 10, 5);
    EXPECT_TRUE(scope.Owns(view));
    EXPECT_TRUE(Counted({kCreatedInScope}));
  }
  EXPECT_TRUE(Counted({kDisposedInScope}));
  Buffer();
  EXPECT_TRUE(Counted({kCreatedOutsideScope, kDisposedOutsideScope}));
}

TEST_F(ScopeTest, ABufferThatOutlivesItsScopeStaysValidAndIsChargedUntilFreed) {
  const auto account = std::make_shared<EscapeAccount>();
  Scope scope(account);
  Buffer(1000);
  at::Tensor kept = Buffer(64).fill_(7);
  const ScopeUsage usage = scope.End();
  EXPECT_TRUE(Counted({kCreatedInScope, kDisposedInScope, kCreatedInScope, kEscaped}));
  EXPECT_EQ(usage.peak_bytes, 1000U);
  EXPECT_EQ(usage.escaped_bytes, 64U);
  EXPECT_EQ(account->live_bytes, 64U);
  EXPECT_EQ(kept.const_data_ptr<uint8_t>()[63], 7);
  kept.reset();
  EXPECT_TRUE(Counted({kDisposedOutsideScope}));
  EXPECT_EQ(account->live_bytes, 0U);
}

TEST_F(ScopeTest, ADetachedBufferHasNotEscaped) {
  Scope scope;
  at::Tensor tensor = Buffer();
  EXPECT_TRUE(scope.Detach(tensor));
  EXPECT_FALSE(scope.Detach(tensor));
  EXPECT_EQ(scope.End().escaped_bytes, 0U);
  tensor.reset();
  EXPECT_TRUE(Counted({kCreatedInScope, kDetached, kDisposedOutsideScope}));
}

TEST_F(ScopeTest, AnAttachedBufferLivesUntilTheScopeEnds) {
  at::Tensor tensor = Buffer();
  Scope scope;
  EXPECT_TRUE(scope.Attach(tensor));
  EXPECT_TRUE(scope.Attach(tensor));
  tensor.reset();
  EXPECT_TRUE(Counted({kCreatedOutsideScope, kAttached}));
  scope.End();
  EXPECT_TRUE(Counted({kDisposedInScope}));
}

TEST_F(ScopeTest, AttachingTakesABufferFromItsScope) {
  Scope outer;
  at::Tensor tensor = Buffer();
  outer.Attach(tensor);
  Scope inner;
  EXPECT_FALSE(inner.Detach(tensor));
  inner.Attach(tensor);
  EXPECT_FALSE(outer.Owns(tensor));
  tensor.reset();
  inner.End();
  EXPECT_TRUE(Counted({kCreatedInScope, kAttached, kDisposedInScope}));
}

TEST_F(ScopeTest, AForeignBufferCannotBeAttached) {
  std::array<float, 32> memory{};
  Scope scope;
  EXPECT_FALSE(scope.Attach(at::from_blob(memory.data(), {32})));
  EXPECT_FALSE(scope.Attach(Buffer(0)));
  EXPECT_TRUE(Counted({}));
}

TEST_F(ScopeTest, MovingOutwardsCountsNothingUntilThereIsNoOuterScope) {
  Scope outer;
  Scope inner;
  const at::Tensor tensor = Buffer();
  EXPECT_FALSE(outer.Owns(tensor));
  EXPECT_TRUE(inner.MoveToOuter(tensor));
  inner.End();
  EXPECT_TRUE(outer.Owns(tensor));
  EXPECT_TRUE(Counted({kCreatedInScope}));
  EXPECT_TRUE(outer.MoveToOuter(tensor));
  outer.End();
  EXPECT_TRUE(Counted({kDetached}));
}

TEST_F(ScopeTest, ATensorMadeIntoAParameterIsCreatedOnceAndDisposedOnce) {
  {
    const Scope scope;
    at::Tensor tensor = at::empty({4});
    const at::Tensor parameter = MakeParameter(tensor);
    tensor.reset();
    EXPECT_TRUE(parameter.requires_grad() && parameter.is_leaf());
    EXPECT_TRUE(Counted({kCreatedInScope}));
  }
  EXPECT_TRUE(Counted({kDisposedInScope}));
}

TEST_F(ScopeTest, AModulesParameterBelongsToNoScope) {
  auto module = std::make_unique<torch::nn::Module>();
  {
    const Scope scope;
    EXPECT_FALSE(scope.Owns(RegisterParameter(*module, "weight", MakeParameter(at::empty({4})))));
  }
  EXPECT_TRUE(Counted({kCreatedInScope, kDetached}));
  module.reset();
  EXPECT_TRUE(Counted({kDisposedOutsideScope}));
}

TEST_F(ScopeTest, NoScopeSuspendsOwnership) {
  const Scope scope;
  {
    const NoScope none;
    EXPECT_FALSE(scope.Owns(Buffer()));
  }
  EXPECT_TRUE(scope.Owns(Buffer()));
}

TEST_F(ScopeTest, CountersAreReadPerThreadAndSummed) {
  const ScopeCounters before = TotalScopeCounters();
  const Scope scope;
  for (int round = 0; round < 2; ++round) {
    std::thread([tensor = Buffer()]() mutable {
      tensor.reset();
      Buffer();
      EXPECT_EQ(ThreadScopeCounters()[kDisposedInScope], 1);
      EXPECT_EQ(ThreadScopeCounters()[kCreatedOutsideScope], 1);
    }).join();
  }
  EXPECT_TRUE(Counted({kCreatedInScope, kCreatedInScope}));
  EXPECT_EQ((TotalScopeCounters() - before).created(), 4);
  EXPECT_EQ((TotalScopeCounters() - before).live(), 0);
}

TEST_F(ScopeTest, AFailedAllocationIsRecorded) {
  Scope scope;
  EXPECT_THROW(Buffer(int64_t{1} << 60), c10::OutOfMemoryError);
  EXPECT_EQ(scope.End().failed_allocation_bytes, size_t{1} << 60U);
}

TEST(BufferPoolTest, ReusesAFreedBufferOfASimilarSize) {
  const BufferPool pool(1 << 20);
  const Scope scope;
  const void* first = Buffer(1000).data_ptr();
  EXPECT_EQ(pool.idle_bytes(), 1024U);
  const at::Tensor second = Buffer(1010);
  EXPECT_EQ(second.data_ptr(), first);
  EXPECT_EQ(pool.idle_bytes(), 0U);
}

TEST(BufferPoolTest, PrefersALargerBufferThatWasUsedLastUnlessItIsFarTooLarge) {
  const BufferPool pool(1 << 24);
  const Scope scope;
  const auto address = [](int64_t bytes) { return at::empty({bytes}, at::kByte).data_ptr(); };
  const void* const small = address(100'000);
  const void* const large = address(300'000);
  EXPECT_NE(large, small);
  EXPECT_EQ(address(100'000), large);
  EXPECT_EQ(address(40'000), small);
}

TEST(BufferPoolTest, GetsBackTheLargeBuffersThatOtherThreadsFreeWhileItHasRoom) {
  constexpr size_t kSize = size_t{4} << 20U;
  const BufferPool pool(kSize + 1024);
  const Scope scope;
  std::vector<at::Tensor> replies = {Buffer(kSize), Buffer(kSize), Buffer(1024)};
  const void* const first = replies[0].data_ptr();
  std::thread([&] {
    for (at::Tensor& reply : replies) reply.reset();
  }).join();
  EXPECT_EQ(pool.idle_bytes(), kSize);
  const at::Tensor next = Buffer(kSize);
  EXPECT_EQ(next.data_ptr(), first);
  EXPECT_EQ(pool.idle_bytes(), 0U);
}

TEST(BufferPoolTest, StaysWithinItsBoundByDroppingTheSizeUnusedForLongest) {
  const BufferPool pool(4096);
  const Scope scope;
  for (const int64_t size : {1024, 2048, 1024, 1536, 5000}) Buffer(size);
  EXPECT_EQ(pool.idle_bytes(), 1024U + 1536U);
  EXPECT_EQ(BufferPool::TotalIdleBytes(), pool.idle_bytes());
}

}  // namespace
}  // namespace torchd::test
