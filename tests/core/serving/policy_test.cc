// The rules that depend on time, through the whole engine and on a clock that the test sets.

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>

#include "core/serving/planners.h"
#include "tests/support/scaler.h"
#include "tests/support/testing.h"

namespace torchd::test {
namespace {

using testing::ElementsAre;

class PolicyTest : public testing::Test {
 protected:
  void CreateWithTrials() {
    ASSERT_THAT(server_.Create({.keep_warm = 0,
                                .auto_rollback = {.enabled = true, .min_requests = 5},
                                .stated = {.auto_rollback = true}}),
                IsOk());
  }

  // Waits for the next event of this action, and gives its detail.
  std::string Await(std::string_view action) {
    while (true) {
      const auto events = server_.registry.events().Wait(position_, absl::Minutes(1)).value();
      if (events.empty()) return "no such event";
      const auto found = std::ranges::find(events, action, &Event::action);
      if (found != events.end()) return found->detail;
    }
  }

  Manifest manifest() const { return server_.model->status()->manifest; }

  // Its square is no F32, so every answer but that for 0 is infinite.
  static constexpr float kDiverged = 1e30F;

  TempFolder folder_;
  ScalerServer server_{folder_.path()};
  uint64_t position_ = 0;
};

TEST_F(PolicyTest, AVersionIsRemovedWhenItReachesTheAgeLimit) {
  ASSERT_THAT(
      server_.Create({.keep_warm = 0,
                      .retention = {.max_age_ms = absl::ToInt64Milliseconds(absl::Hours(24))},
                      .stated = {.max_age = true}}),
      IsOk());
  ASSERT_THAT(server_.Push(2), IsOk());
  ASSERT_THAT(server_.Push(3), IsOk());
  server_.clock.Advance(absl::Hours(24) - absl::Seconds(1));
  EXPECT_FALSE(server_.model->committer().IsDueForPruning());
  server_.clock.Advance(absl::Seconds(1));
  server_.registry.Tend();
  EXPECT_EQ(Await("retention"), "removed version 1");
  EXPECT_THAT(manifest().versions, ElementsAre(2, 3));
}

TEST_F(PolicyTest, AVersionThatIsBeingReadOutlastsRetention) {
  ASSERT_THAT(
      server_.Create(
          {.keep_warm = 0, .retention = {.max_versions = 2}, .stated = {.max_versions = true}}),
      IsOk());
  Pins::Pin pin;
  ASSERT_THAT(server_.model->Record(1, &pin), IsOk());
  ASSERT_THAT(server_.Push(2), IsOk());
  ASSERT_THAT(server_.Push(3), IsOk());
  EXPECT_THAT(manifest().versions, ElementsAre(1, 2, 3));
  pin.reset();
  server_.registry.Tend();
  EXPECT_EQ(Await("retention"), "removed version 1");
}

TEST_F(PolicyTest, AVersionThatFailsItsTrialIsRolledBackAndTheModelHeld) {
  CreateWithTrials();
  ASSERT_THAT(server_.Push(kDiverged), IsOk());
  for (int i = 0; i < 5; ++i) EXPECT_TRUE(std::isinf(server_.Answer(1)));
  EXPECT_THAT(Await("auto-rollback"), testing::HasSubstr("withdrew version 2, as 5 of 5"));
  EXPECT_EQ(server_.Answer(1), 1);
  EXPECT_TRUE(manifest().held);
}

TEST_F(PolicyTest, AVersionThatHasPassedItsTrialIsLeftAlone) {
  CreateWithTrials();
  ASSERT_THAT(server_.Push(kDiverged), IsOk());
  for (int i = 0; i < 5; ++i) server_.Answer(0);
  EXPECT_THAT(manifest().unproven, ElementsAre(2));
  server_.clock.Advance(absl::Minutes(11));
  server_.Answer(0);
  EXPECT_EQ(Await("trial"), "version 2 has passed its trial");
  EXPECT_THAT(manifest().unproven, testing::IsEmpty());
  EXPECT_FALSE(server_.model->status()->resident[0]->trial.active());
}

TEST_F(PolicyTest, DeletingAModelFreesTheBaselineThatItsTrialLoaded) {
  CreateWithTrials();
  ASSERT_THAT(server_.Push(kDiverged), IsOk());
  for (int i = 0; i < 5; ++i) server_.Answer(1);
  Await("auto-rollback");
  ASSERT_THAT(server_.model->Commit(changes::Delete()), IsOk());
  const absl::Time deadline = absl::Now() + absl::Minutes(1);
  while (!server_.registry.census().Take().versions.empty() && absl::Now() < deadline)
    server_.registry.Tend();
  EXPECT_TRUE(server_.registry.census().Take().versions.empty());
}

TEST_F(PolicyTest, ACanaryStaysOnTrialHoweverLongItLasts) {
  CreateWithTrials();
  ASSERT_THAT(server_.Push(kDiverged, {}, {.stage = true}), IsOk());
  ASSERT_THAT(server_.model->Commit(changes::Canary({2, 100})), IsOk());
  for (int i = 0; i < 5; ++i) server_.Answer(0);
  server_.clock.Advance(absl::Hours(1000));
  server_.Answer(1);
  EXPECT_THAT(Await("auto-rollback"), testing::HasSubstr("withdrew version 2"));
  EXPECT_EQ(server_.Answer(1), 1);
}

}  // namespace
}  // namespace torchd::test
