#include "core/rollout/retention.h"

#include <cstdint>
#include <random>
#include <set>

#include "absl/time/time.h"

#include "core/rollout/routing.h"
#include "tests/support/testing.h"

namespace torchd::test {
namespace {

using testing::ElementsAre;

// Version N is made on day N.
absl::Time Day(int64_t number) { return absl::UnixEpoch() + absl::Hours(24 * number); }

Manifest WithRetention(Retention retention, int versions) {
  Manifest manifest{.policy = {.retention = retention}};
  for (int i = 0; i < versions; ++i) AddVersion(manifest, Arrival::kCurrent);
  return manifest;
}

TEST(RetentionTest, TheOldestVersionsExpireUnlessTheyAnswer) {
  Manifest manifest = WithRetention({.max_versions = 2}, 7);
  manifest.labels["stable"] = 2;
  manifest.warm = {4};
  EXPECT_THAT(FindExpired(manifest, Day, Day(8)).expired, ElementsAre(1, 3, 5));
}

TEST(RetentionTest, AFloodOfStagedVersionsLeavesTheRollbackStackAlone) {
  Manifest manifest = WithRetention({.max_versions = 3}, 3);
  for (int i = 0; i < 5; ++i) AddVersion(manifest, Arrival::kStaged);
  EXPECT_THAT(FindExpired(manifest, Day, Day(9)).expired, ElementsAre(4, 5));
}

TEST(RetentionTest, AnAgeLimitSaysWhenTheNextVersionExpires) {
  const Manifest manifest = WithRetention(
      {.max_versions = 0, .max_age_ms = absl::ToInt64Milliseconds(absl::Hours(240))}, 5);
  const Expiry expiry = FindExpired(manifest, Day, Day(12));
  EXPECT_THAT(expiry.expired, ElementsAre(1, 2));
  EXPECT_EQ(expiry.next, Day(13));
  EXPECT_THAT(FindExpired(manifest, Day, Day(1000)).expired, ElementsAre(1, 2, 3));
}

TEST(RetentionTest, NoSeriesOfChangesRemovesAVersionThatIsNeeded) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  Manifest manifest = WithRetention({.max_versions = 1, .max_age_ms = 1}, 1);
  manifest.policy.auto_rollback.enabled = true;
  for (int step = 0; step < 3000; ++step) {
    const int64_t previous = manifest.current();
    const int64_t any = manifest.versions[random() % manifest.versions.size()];
    const auto kind = random() % 7;
    if (kind < 3) AddVersion(manifest, static_cast<Arrival>(kind));
    if (kind == 3) PopActivation(manifest).IgnoreError();
    if (kind == 4) PushActivation(manifest, any);
    if (kind == 5) SetShare(manifest, &Manifest::canary, {any, 5}).IgnoreError();
    if (kind == 6) SetLabel(manifest, "stable", any).IgnoreError();
    NoteActivation(manifest, previous, kind == 3, random() % 2 == 0, Day(step));

    std::set<int64_t> needed = RoutedVersions(manifest);
    needed.insert({manifest.rollback_target(), manifest.pending, LastProven(manifest)});
    needed.erase(0);
    const int64_t current = manifest.current();
    for (const int64_t number : FindExpired(manifest, Day, Day(10'000)).expired)
      RemoveVersion(manifest, number);
    ASSERT_THAT(manifest.versions, testing::IsSupersetOf(needed)) << step;
    ASSERT_EQ(manifest.current(), current) << step;
    ASSERT_LE(manifest.versions.size(), needed.size() + 1) << step;
  }
}

TEST(RetentionTest, ABaseExpiresOnlyWithItsLastAdapter) {
  Manifest manifest = WithRetention({.max_versions = 2}, 6);
  manifest.bases = {{2, 1}, {4, 3}};
  manifest.labels["customer"] = 4;
  EXPECT_THAT(FindExpired(manifest, Day, Day(7)).expired, ElementsAre(1, 2));
}

}  // namespace
}  // namespace torchd::test
