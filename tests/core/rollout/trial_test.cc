#include "core/rollout/trial.h"

#include <memory>
#include <optional>

#include "absl/time/time.h"

#include "tests/support/testing.h"

namespace torchd::test {
namespace {

class TrialTest : public testing::Test {
 protected:
  TrialTest() {
    trial_.Start({.enabled = true, .max_failure_rate = 0.1, .min_requests = 20}, end_);
  }

  // Returns how often the trial asked to be judged.
  int Record(int count, Fault fault, absl::Time now = absl::UnixEpoch()) {
    int asked = 0;
    for (int i = 0; i < count; ++i)
      asked += trial_.Record(fault, [] { return std::make_shared<const Probe>(); }, now) ? 1 : 0;
    return asked;
  }

  const absl::Time end_ = absl::UnixEpoch() + absl::Minutes(10);
  Trial trial_;
};

TEST_F(TrialTest, FailuresAreJudgedOnceTheyExceedTheRateOverEnoughRequests) {
  EXPECT_EQ(Record(3, Fault::kError), 0);
  EXPECT_EQ(Record(16, Fault::kNone), 0);
  EXPECT_EQ(Record(5, Fault::kNone), 1);
  EXPECT_EQ(trial_.TakeSuspects().value().size(), 3U);
  EXPECT_THAT(trial_.Conclude({.guilty = 3}).value().reason, testing::HasSubstr("3 of 24"));
}

TEST_F(TrialTest, ARateThatEqualsTheBoundPasses) {
  EXPECT_EQ(Record(18, Fault::kNone) + Record(2, Fault::kNan), 0);
  EXPECT_EQ(Record(1, Fault::kNan), 1);
}

TEST_F(TrialTest, MalformedRequestsCountNeitherForNorAgainstAVersion) {
  EXPECT_EQ(Record(20, Fault::kError), 1);
  EXPECT_EQ(trial_.TakeSuspects().value().size(), 20U);
  EXPECT_EQ(trial_.Conclude({}), std::nullopt);
  EXPECT_FALSE(trial_.IsConvincing());
}

TEST_F(TrialTest, ATrialEndsOnlyAfterItsPeriodAndEnoughRequests) {
  const absl::Time later = end_ + absl::Seconds(1);
  EXPECT_EQ(Record(19, Fault::kNone, later), 0);
  EXPECT_EQ(Record(1, Fault::kNone, end_), 0);
  EXPECT_FALSE(trial_.IsOver(end_));
  EXPECT_EQ(Record(1, Fault::kNone, later), 1);
  EXPECT_TRUE(trial_.IsOver(later));
}

TEST_F(TrialTest, ALongGoodStartDoesNotHideLaterFailures) {
  Record(100'000, Fault::kNone);
  EXPECT_NE(trial_.Conclude({.guilty = 120}), std::nullopt);
}

TEST_F(TrialTest, AFaultThatThePreviousVersionSharesIsInherited) {
  EXPECT_TRUE(trial_.Conclude({.guilty = 20, .inherited = 10}).value().is_inherited);
  EXPECT_FALSE(trial_.Conclude({.guilty = 20, .inherited = 9}).value().is_inherited);
}

}  // namespace
}  // namespace torchd::test
