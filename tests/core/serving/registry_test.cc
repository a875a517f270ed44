#include "core/serving/registry.h"

#include <atomic>
#include <deque>
#include <optional>
#include <random>
#include <thread>

#include "absl/time/clock.h"

#include "core/tensor/counters.h"
#include "core/transfer/downloads.h"
#include "server/metrics/metrics.h"
#include "tests/support/scaler.h"
#include "tests/support/testing.h"

namespace torchd::test {
namespace {

using absl::StatusCode;

class RegistryTest : public testing::Test {
 protected:
  RegistryTest() { EXPECT_THAT(server_->Create(), IsOk()); }

  const int64_t live_before_ = TotalScopeCounters().live();
  TempFolder folder_;
  std::optional<ScalerServer> server_{std::in_place, folder_.path()};
};

TEST_F(RegistryTest, AnEagerModuleIsServedSwappedRestoredAndRolledBack) {
  EXPECT_EQ(server_->Answer(2), 2);
  ASSERT_THAT(server_->Push(3), IsOk());
  EXPECT_EQ(server_->Answer(2), 2 * 3 * 3);
  ASSERT_THAT(server_.emplace(folder_.path()).model->Restore(), IsOk());
  EXPECT_EQ(server_->Answer(2), 2 * 3 * 3);
  ASSERT_THAT(server_->model->Rollback({}), IsOk());
  EXPECT_EQ(server_->Answer(2), 2);
  EXPECT_EQ(ReadSafetensorsHeader(*OpenStateDict(*server_->model, 1).value().files[0].bytes)
                .value()
                .entries.size(),
            3U);
  server_.reset();
  EXPECT_EQ(TotalScopeCounters().live(), live_before_);
}

TEST_F(RegistryTest, AnEagerModulesWritesReachNoLaterRequest) {
  std::deque<ScalerCall> calls;
  for (int i = 0; i < 300; ++i) server_->registry.Predict(calls.emplace_back(-1));
  for (ScalerCall& call : calls) EXPECT_EQ(call.Answer(), -1);
}

TEST_F(RegistryTest, MemoryThatOutlivesARequestIsCountedAgainstItsModel) {
  using testing::HasSubstr;
  server_->Answer(200);
  EXPECT_THAT(Scrape(server_->registry, true),
              testing::AllOf(HasSubstr("torchd_scope_escaped_live_bytes{model=\"m\"} 8\n"),
                             HasSubstr("torchd_scope_escaped_bytes_sum{model=\"m\"} 8\n")));
  Leaked().reset();
  EXPECT_THAT(Scrape(server_->registry, true),
              HasSubstr("torchd_scope_escaped_live_bytes{model=\"m\"} 0\n"));
}

TEST_F(RegistryTest, AChangeThatComesBeforeTheRestoreStillBuildsOnTheStore) {
  ASSERT_THAT(server_->Push(3), IsOk());
  Model& model = *server_.emplace(folder_.path()).model;
  EXPECT_EQ(model.Rollback({}).value().previous, 2);
  ASSERT_THAT(model.Restore(), IsOk());
  EXPECT_EQ(server_->Answer(2), 2);
  // A rollback does not load the version that it leaves, which may be one that hangs.
  EXPECT_THAT(model.RouteFor({.version = 2}).status(),
              Fails(absl::StatusCode::kFailedPrecondition, "stored but not in memory"));
}

TEST_F(RegistryTest, EveryCallRespondsOnceThroughCancellationAndShutdown) {
  std::deque<ScalerCall> calls;
  for (int i = 0; i < 1000; ++i) {
    server_->registry.Predict(calls.emplace_back(1));
    if (i % 2 == 1) server_->registry.Cancel(calls.back());
  }
  server_.reset();
  for (size_t i = 0; i < calls.size(); ++i) {
    EXPECT_TRUE(calls[i].Wait().ok() || (i % 2 == 1 && absl::IsCancelled(calls[i].Wait().status())))
        << i;
  }
}

// Each version's scale is its number.
void PredictAndCancel(Registry& registry, unsigned seed, const std::atomic<bool>& is_done) {
  std::mt19937 random(seed);
  while (!is_done) {
    std::deque<ScalerCall> calls;
    std::vector<bool> is_cancelled;
    for (int i = 0; i < 16; ++i) {
      registry.Predict(calls.emplace_back(1));
      is_cancelled.push_back(random() % 3 == 0);
    }
    for (size_t i = 0; i < calls.size(); ++i) {
      if (is_cancelled[i]) registry.Cancel(calls[i]);
    }
    for (size_t i = 0; i < calls.size(); ++i) {
      const absl::StatusOr<PredictResponse>& response = calls[i].Wait();
      if (response.ok()) {
        EXPECT_EQ(calls[i].Answer(), response->version * response->version);
      } else if (!is_cancelled[i] || !absl::IsCancelled(response.status())) {
        EXPECT_THAT(response, Fails(StatusCode::kFailedPrecondition, "unloaded"));
      }
    }
  }
}

TEST_F(RegistryTest, EveryCallRespondsOnceThroughSwapsAndUnloads) {
  std::atomic<bool> is_done = false;
  std::vector<std::jthread> clients;
  for (const unsigned seed : {1, 2, 3})
    clients.emplace_back([&, seed] { PredictAndCancel(server_->registry, seed, is_done); });
  const auto load = [](Plan& plan) {
    plan.manifest.loaded = true;
    return absl::OkStatus();
  };
  for (int version = 2; version < 30; ++version) {
    EXPECT_THAT(server_->Push(static_cast<float>(version)), IsOk());
    EXPECT_THAT(
        version % 3 == 0 ? server_->model->Rollback({}) : server_->model->Commit(changes::Unload()),
        IsOk());
    EXPECT_THAT(server_->model->Commit({.action = "load", .plan = load}), IsOk());
  }
  is_done = true;
}

TEST_F(RegistryTest, AnUploadIsServedWheneverItsHeadStartIsTakenAway) {
  for (int scale = 2; scale < 12; ++scale) {
    const std::jthread other_change([&] {
      absl::SleepFor(absl::Milliseconds(scale * scale));  // so that the rounds race differently
      server_->registry.head_starts().FreeMemory();
    });
    ASSERT_THAT(server_->Upload(static_cast<float>(scale)), IsOk());
    EXPECT_EQ(server_->Answer(1), scale * scale);
  }
}

TEST_F(RegistryTest, ARequestPastItsDeadlineIsNotRun) {
  ScalerCall call(1);
  call.request.deadline = absl::UnixEpoch();
  server_->registry.Predict(call);
  EXPECT_THAT(call.Wait(), Fails(StatusCode::kDeadlineExceeded, "before the request could run"));
}

TEST_F(RegistryTest, ARunStopsAtItsNextAllocationOnceItHasExpired) {
  ScalerCall endless(50);
  endless.request.deadline = absl::Now() + absl::Milliseconds(200);
  server_->registry.Predict(endless);
  EXPECT_THAT(endless.Wait(), Fails(StatusCode::kDeadlineExceeded, "deadline"));
  EXPECT_EQ(server_->Answer(2), 2);
}

}  // namespace
}  // namespace torchd::test
