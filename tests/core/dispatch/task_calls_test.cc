// Requests of many texts, whose parts run on several threads. ThreadSanitizer runs these too.
#include <algorithm>
#include <deque>
#include <optional>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "ATen/ops/tensor.h"

#include "core/format/sha256.h"
#include "core/module/eager/register.h"
#include "tests/support/scaler.h"
#include "tests/support/testing.h"

namespace torchd::test {
namespace {

// Its one logit is the sum of the ids.
struct IdAdder : torch::nn::Module {
  static constexpr bool kStateless = true;

  at::Tensor forward(const at::Tensor& ids) const { return ids.sum(1, true) * one; }

  at::Tensor one = register_buffer("one", at::tensor(1.F));
};
TORCHD_REGISTER_MODULE(IdAdder, "input_ids");

ModelFile FileOf(const std::string& name, const std::string& text) {
  return {name, Sha256Of(text), StringSource(text)};
}

// Version N has the word "a" at id N + 4.
absl::Status CreateAdder(Model& model, int version) {
  std::string words = "[CLS]\n[SEP]\n[UNK]\n[PAD]\n[MASK]\n";
  for (int i = 1; i < version; ++i) absl::StrAppend(&words, "word", i, "\n");
  VersionParts parts{.module_kind = "eager",
                     .module = FileOf("config.json", R"({"architecture": "IdAdder"})")};
  parts.assets = {FileOf("vocab.txt", words + "a\n")};
  return model.Commit(changes::Create(parts, {})).status();
}

// Text i is the word "a", i times.
void AskForTexts(ScalerCall& call, size_t count) {
  call.request.method = "classify";
  call.request.inputs = {{"activation", std::string("none")}};
  for (std::string text; call.request.inputs.size() <= count; text += " a")
    call.request.inputs.push_back({ByIndex("text", text.size() / 2), text});
}

void ExpectFromOneVersion(const PredictResponse& response) {
  const at::Tensor& scores = *response.outputs[0].tensor();
  for (int64_t i = 0; i < scores.size(0); ++i)
    ASSERT_EQ(scores[i].item<float>(), 1 + (i * (response.version + 4))) << i;
}

TEST(TaskCallsTest, EachRespondsOnceAndFromOneVersionThroughSwapsCancellationAndShutdown) {
  const TempFolder folder;
  std::optional<ScalerServer> server(std::in_place, folder.path());
  ASSERT_THAT(CreateAdder(*server->model, 1), IsOk());
  std::deque<ScalerCall> calls;
  std::vector<bool> is_cancelled;
  {
    const std::jthread swaps([&] {
      for (int version = 2; version < 12; ++version)
        EXPECT_THAT(CreateAdder(*server->model, version), IsOk());
    });
    std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
    for (size_t i = 0; i < 200; ++i) {
      AskForTexts(calls.emplace_back(0), 1 + (random() % 100));
      server->registry.Predict(calls.back());
      is_cancelled.push_back(false);
      const size_t other = i - std::min<size_t>(i, random() % 4);
      if (i % 3 == 0) {
        is_cancelled[other] = true;
        server->registry.Cancel(calls[other]);
      }
      if (i >= 8) calls[i - 8].Wait().IgnoreError();
    }
  }
  server.reset();
  for (size_t i = 0; i < calls.size(); ++i) {
    const absl::StatusOr<PredictResponse>& response = calls[i].Wait();
    if (is_cancelled[i] && absl::IsCancelled(response.status())) continue;
    ASSERT_THAT(response, IsOk());
    ExpectFromOneVersion(*response);
  }
}

}  // namespace
}  // namespace torchd::test
