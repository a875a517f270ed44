// The engine as a library, serving an eager module.
#include "core/serving/registry.h"

#include <deque>
#include <optional>

#include "ATen/ops/full.h"
#include "ATen/ops/zeros.h"
#include "absl/synchronization/notification.h"

#include "core/checkpoint/tree.h"
#include "core/format/sha256.h"
#include "core/module/eager/register.h"
#include "core/serving/downloads.h"
#include "core/store/local_store.h"
#include "core/tensor/counters.h"
#include "server/metrics/metrics.h"
#include "tests/support/failing_files.h"
#include "tests/support/testing.h"

namespace torchd::test {
namespace {

// Where a run keeps a tensor as large as x, if x has an element above 100.
at::Tensor& Leaked() {
  static at::Tensor leaked;
  return leaked;
}

// `calls` counts the runs so far in which x had a negative element.
struct Scaler : torch::nn::Module {
  static constexpr bool kStateless = true;

  at::Tensor forward(const at::Tensor& x) const {
    at::Tensor result = (x * scale + calls) * tied_scale;
    if (x.min().item<float>() < 0) calls.add_(1);
    if (x.max().item<float>() > 100) Leaked() = x * 2;
    return result;
  }

  at::Tensor scale = register_buffer("scale", at::ones({2}));
  at::Tensor tied_scale = register_buffer("tied_scale", scale);
  at::Tensor calls = register_buffer("calls", at::zeros({}));
};
TORCHD_REGISTER_MODULE(Scaler, "x");

class Call final : public PredictCall {
 public:
  explicit Call(float x) { request = {.model = "m", .inputs = {{"x", at::full({1, 2}, x)}}}; }

  const absl::StatusOr<PredictResponse>& Wait() {
    done_.WaitForNotification();
    return response_;
  }
  float Answer() { return Wait().value().outputs[0].tensor()->flatten()[1].item<float>(); }

 private:
  void Respond(absl::StatusOr<PredictResponse> response) override {
    response_ = std::move(response);
    done_.Notify();  // dies if it is called twice
  }

  absl::StatusOr<PredictResponse> response_;
  absl::Notification done_;
};

class RegistryTest : public testing::Test {
 protected:
  RegistryTest() {
    Restart();
    const std::string config = R"({"architecture": "Scaler"})";
    const ModelSource source{.module_kind = "eager",
                             .module = {"config.json", Sha256Of(config), StringSource(config)}};
    EXPECT_THAT(model_->Sync(source), IsOk());
  }

  void Stop() {
    model_.reset();
    registry_.reset();
    store_.reset();
  }

  void Restart() {
    Stop();
    store_ = OpenLocalStore(folder_.path(), files_).value();
    registry_.emplace(*store_,
                      Registry::Options{.workers = {.workers = 3}, .make_observer = MakeObserver});
    model_ = registry_->FindOrAdd("m").value();
    EXPECT_THAT(model_->Restore(), IsOk());
  }

  absl::Status PushScale(float scale) {
    const Tree state{Tree::Dict{{"scale", {at::full({2}, scale)}}, {"calls", {at::zeros({})}}}};
    const SourceFile file{.name = "model.safetensors",
                          .bytes = StringSource(SaveTreeToBytes(state).value())};
    return model_->Push({&file, 1}, {}, {}).status();
  }

  float Answer(float x) {
    Call call(x);
    registry_->Predict(call);
    return call.Answer();
  }

  const int64_t live_before_ = TotalScopeCounters().live();
  TempFolder folder_;

  std::shared_ptr<FailingFiles> files_ = std::make_shared<FailingFiles>();
  std::unique_ptr<Store> store_;
  std::optional<Registry> registry_;
  std::shared_ptr<Model> model_;
};

TEST_F(RegistryTest, AnEagerModuleIsServedSwappedRestoredAndRolledBack) {
  EXPECT_EQ(Answer(2), 2);
  ASSERT_THAT(PushScale(3), IsOk());
  EXPECT_EQ(Answer(2), 2 * 3 * 3);
  Restart();
  EXPECT_EQ(Answer(2), 2 * 3 * 3);
  ASSERT_THAT(model_->Rollback({}), IsOk());
  EXPECT_EQ(Answer(2), 2);
  EXPECT_EQ(ReadSafetensorsHeader(*OpenStateDict(*model_, 1).value().files[0].bytes)
                .value()
                .entries.size(),
            3U);
  Stop();
  EXPECT_EQ(TotalScopeCounters().live(), live_before_);
}

TEST_F(RegistryTest, AnEagerModulesWritesReachNoLaterRequest) {
  std::deque<Call> calls;
  for (int i = 0; i < 300; ++i) registry_->Predict(calls.emplace_back(-1));
  for (Call& call : calls) EXPECT_EQ(call.Answer(), -1);
}

TEST_F(RegistryTest, MemoryThatOutlivesARequestIsCountedAgainstItsModel) {
  using testing::HasSubstr;
  Answer(200);
  EXPECT_THAT(Scrape(*registry_, true),
              testing::AllOf(HasSubstr("torchd_scope_escaped_live_bytes{model=\"m\"} 8\n"),
                             HasSubstr("torchd_scope_escaped_bytes_sum{model=\"m\"} 8\n")));
  Leaked().reset();
  EXPECT_THAT(Scrape(*registry_, true),
              HasSubstr("torchd_scope_escaped_live_bytes{model=\"m\"} 0\n"));
}

TEST_F(RegistryTest, AChangeThatComesBeforeTheRestoreStillBuildsOnTheStore) {
  ASSERT_THAT(PushScale(3), IsOk());
  Stop();
  store_ = OpenLocalStore(folder_.path()).value();
  registry_.emplace(*store_, Registry::Options{});
  model_ = registry_->FindOrAdd("m").value();
  EXPECT_EQ(model_->Rollback({}).value().previous, 2);
  ASSERT_THAT(model_->Restore(), IsOk());
  EXPECT_THAT(model_->RouteFor({.version = 2}), IsOk());
}

TEST_F(RegistryTest, EveryCallRespondsOnceThroughCancellationAndShutdown) {
  std::deque<Call> calls;
  for (int i = 0; i < 1000; ++i) {
    registry_->Predict(calls.emplace_back(1));
    if (i % 2 == 1) registry_->Cancel(calls.back());
  }
  Stop();
  for (size_t i = 0; i < calls.size(); ++i) {
    EXPECT_TRUE(calls[i].Wait().ok() || (i % 2 == 1 && absl::IsCancelled(calls[i].Wait().status())))
        << i;
  }
}

TEST_F(RegistryTest, ARequestPastItsDeadlineIsNotRun) {
  Call call(1);
  call.request.deadline = absl::UnixEpoch();
  registry_->Predict(call);
  EXPECT_THAT(call.Wait(), Fails(absl::StatusCode::kDeadlineExceeded, "deadline"));
}

TEST_F(RegistryTest, WhicheverFileCallOfAPushFailsMemoryAndDiskAgree) {
  files_->FailCall(-1);
  ASSERT_THAT(PushScale(2), IsOk());
  const int call_count = static_cast<int>(files_->calls().size());
  float serving = 2;
  int refusals = 0;
  for (int failing = 0; failing < call_count; ++failing) {
    const auto scale = static_cast<float>(failing + 3);
    files_->FailCall(failing);
    const absl::Status pushed = PushScale(scale);
    SCOPED_TRACE(files_->calls().at(failing) + ": " + pushed.ToString());
    files_->FailCall(-1);
    refusals += pushed.ok() ? 0 : 1;
    if (pushed.ok() || absl::StrContains(pushed.message(), "has taken effect")) serving = scale;
    EXPECT_EQ(Answer(1), serving * serving);
    EXPECT_TRUE(std::filesystem::is_empty(folder_.path() / "staging"));
    Restart();
    EXPECT_EQ(Answer(1), serving * serving);
  }
  EXPECT_EQ(refusals, call_count - 2);  // only the event log may fail unnoticed
}

}  // namespace
}  // namespace torchd::test
