#include "core/rollout/routing.h"

#include <cstdint>
#include <string>

#include "absl/strings/str_cat.h"

#include "core/rollout/split.h"
#include "tests/support/testing.h"

namespace torchd::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

// Versions 1 to `count`, each of which was made current in turn.
Manifest Pushed(int count) {
  Manifest manifest;
  for (int i = 0; i < count; ++i) AddVersion(manifest, Arrival::kCurrent);
  return manifest;
}

TEST(RoutingTest, RollbacksRetraceTheActivationsAndNotTheNumbers) {
  Manifest manifest = Pushed(3);
  PushActivation(manifest, 1);
  for (const int64_t expected : {3, 2, 1}) {
    ASSERT_THAT(PopActivation(manifest), IsOk());
    EXPECT_EQ(manifest.current(), expected);
  }
  EXPECT_THAT(PopActivation(manifest),
              Fails(absl::StatusCode::kFailedPrecondition, "nothing to roll back to"));
}

TEST(RoutingTest, AHoldStagesAutomaticVersionsUntilAPersonPushes) {
  Manifest manifest = Pushed(2);
  ASSERT_THAT(PopActivation(manifest), IsOk());
  EXPECT_EQ(AddVersion(manifest, Arrival::kAutomatic), 3);
  EXPECT_EQ(manifest.current(), 1);
  EXPECT_EQ(BaseFor(manifest, /*automatic=*/true), 3);
  EXPECT_EQ(BaseFor(manifest, /*automatic=*/false), 1);
  AddVersion(manifest, Arrival::kCurrent);
  EXPECT_EQ(AddVersion(manifest, Arrival::kAutomatic), 5);
  EXPECT_EQ(manifest.current(), 5);
}

TEST(RoutingTest, ANewCurrentVersionEndsTheCanaryButNotAnotherVersionsShadow) {
  Manifest manifest = Pushed(3);
  ASSERT_THAT(SetShare(manifest, &Manifest::canary, {1, 10}), IsOk());
  ASSERT_THAT(SetShare(manifest, &Manifest::shadow, {2, 50}), IsOk());
  EXPECT_THAT(RoutedVersions(manifest), ElementsAre(1, 2, 3));
  AddVersion(manifest, Arrival::kCurrent);
  EXPECT_THAT(RoutedVersions(manifest), ElementsAre(2, 4));
  PushActivation(manifest, 2);
  EXPECT_EQ(manifest.shadow, Share());
}

TEST(RoutingTest, ABadShareOrLabelIsRefused) {
  Manifest manifest = Pushed(2);
  for (const double percent : {-1.0, 100.5, std::nan("")})
    EXPECT_THAT(SetShare(manifest, &Manifest::canary, {1, percent}), IsInvalid("not a percentage"));
  EXPECT_THAT(SetShare(manifest, &Manifest::canary, {2, 5}),
              Fails(absl::StatusCode::kFailedPrecondition, "is the current one"));
  EXPECT_THAT(SetLabel(manifest, "12", 1), IsInvalid("not a number"));
  EXPECT_THAT(SetLabel(manifest, "stable", 3), Fails(absl::StatusCode::kNotFound, "from 1 to 2"));
  EXPECT_EQ(manifest, Pushed(2));
}

TEST(RoutingTest, AShadowGainsNoTrafficButALabelAndACanaryDo) {
  const Manifest before = Pushed(4);
  Manifest after = before;
  after.shadow = {1, 100};
  after.canary = {2, 1};
  after.labels["stable"] = 3;
  EXPECT_EQ(GainingTraffic(before, after), (std::set<int64_t>{2, 3}));
  EXPECT_TRUE(GainingTraffic(after, after).empty());
}

TEST(RoutingTest, AVersionIsJudgedByTheLastOneAndByTheLastProvenOne) {
  Manifest manifest = Pushed(1);
  manifest.policy.auto_rollback.enabled = true;
  const auto push = [&](bool last_did_well) {
    const int64_t previous = manifest.current();
    const int64_t number = AddVersion(manifest, Arrival::kCurrent);
    NoteActivation(manifest, previous, /*is_rollback=*/false, last_did_well, absl::UnixEpoch());
    return BaselinesOf(manifest, number);
  };
  EXPECT_THAT(push(false), ElementsAre(1));
  EXPECT_THAT(push(false), ElementsAre(2, 1));
  EXPECT_THAT(push(true), ElementsAre(3));
  manifest.canary = {1, 5};
  EXPECT_THAT(BaselinesOf(manifest, 1), ElementsAre(4));
}

TEST(RoutingTest, ARollbackStartsNoTrial) {
  Manifest manifest = Pushed(3);
  manifest.policy.auto_rollback.enabled = true;
  manifest.unproven = {2, 3};
  ASSERT_THAT(PopActivation(manifest), IsOk());
  NoteActivation(manifest, 3, /*is_rollback=*/true, /*did_well=*/false, absl::UnixEpoch());
  EXPECT_THAT(manifest.unproven, IsEmpty());
}

TEST(RoutingTest, EveryRunOfRequestsHasCloseToItsShare) {
  EvenSplit split;
  for (int run = 0; run < 100; ++run) {
    int taken = 0;
    for (int request = 0; request < 100; ++request) taken += split.Takes(10) ? 1 : 0;
    EXPECT_NEAR(taken, 10, 2);
  }
}

TEST(RoutingTest, AKeyStaysWithTheCanaryAsItsShareGrows) {
  int taken = 0;
  for (int user = 0; user < 2000; ++user) {
    const std::string key = absl::StrCat("user-", user);
    if (!TakesKey(key, 7, 10)) continue;
    ++taken;
    EXPECT_TRUE(TakesKey(key, 7, 50));
  }
  EXPECT_NEAR(taken, 200, 40);
}

}  // namespace
}  // namespace torchd::test
