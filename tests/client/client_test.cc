// The C++ client against the daemon, as a process. tests/e2e/test_torchctl.py covers it further.
#include "client/cpp/client.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <fstream>

#include "core/format/array_json.h"
#include "core/format/byte_source.h"
#include "proto/values.h"
#include "tests/support/testing.h"

namespace torchd::test {
namespace {

class ClientTest : public testing::Test {
 protected:
  void SetUp() override {
    std::array<int, 2> ends{};
    ASSERT_EQ(pipe2(ends.data(), O_CLOEXEC), 0);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDERR_FILENO);
    std::vector<std::string> words = {TORCHD_DAEMON,  example_ / "digits", "--state-dir",
                                      folder_.path(), "--grpc=0",          "--http=0",
                                      "--metrics=0"};
    std::vector<char*> argv(words.size() + 1);
    std::ranges::transform(words, argv.begin(), [](std::string& word) { return word.data(); });
    ASSERT_EQ(posix_spawn(&daemon_, argv[0], &actions, nullptr, argv.data(), environ), 0);
    posix_spawn_file_actions_destroy(&actions);
    log_.open("/proc/self/fd/" + std::to_string(ends[0]));
    for (const int end : ends) close(end);
    for (std::string word; log_ >> word && word != "ready";) {
      if (word == "grpc") log_ >> address_;
    }
    ASSERT_TRUE(log_.good());
  }

  void TearDown() override {
    if (daemon_ == 0) return;
    kill(daemon_, SIGTERM);
    int status = -1;
    waitpid(daemon_, &status, 0);
    EXPECT_EQ(status, 0);
  }

  const std::filesystem::path example_ = TORCHD_EXAMPLE;
  TempFolder folder_;
  pid_t daemon_ = 0;
  std::ifstream log_;
  std::string address_;
};

TEST_F(ClientTest, AStreamStaysOnItsVersionAndEndsAtItsFirstFailure) {
  const client::Client client(address_);
  v1::PredictRequest request;
  request.set_model("digits");
  *request.add_inputs() = ToProto({"x", Array{{DType::kF32, {1, 64}}, std::string(256, '\0')}});
  const std::unique_ptr<client::PredictStream> stream = client.OpenStream();
  EXPECT_EQ(stream->Predict(request).value().version(), 1);
  ASSERT_THAT(client.Push("digits", example_ / "final.safetensors"), IsOk());
  EXPECT_EQ(stream->Predict(request).value().version(), 1);
  EXPECT_EQ(client.OpenStream()->Predict(request).value().version(), 2);
  EXPECT_THAT(stream->Predict({}), IsInvalid("'x' is missing"));
  EXPECT_THAT(stream->Predict(request), IsInvalid("'x' is missing"));
}

TEST_F(ClientTest, PushesPredictsAndPulls) {
  const client::Client client(address_);
  const std::string checkpoint = ReadFile(example_ / "final.safetensors").value();
  uint64_t sent = 0;
  const auto progress = [&](uint64_t done, uint64_t /*total*/) { sent = done; };
  EXPECT_EQ(client.Push("digits", example_ / "final.safetensors", {.progress = progress})
                .value()
                .version(),
            2);
  EXPECT_EQ(sent, checkpoint.size());

  v1::PredictRequest request;
  request.set_model("digits");
  const std::string sample = ReadFile(example_ / "digits/sample.json").value();
  *request.add_inputs() = ToProto({"x", ArrayFromJson(sample, DType::kF32).value()});
  const NamedPlainValue digit = FromProto(client.Predict(request).value().outputs(0)).value();
  EXPECT_THAT(ElementsAsJson(std::get<Array>(digit.value)), testing::ElementsAre("8"));

  ASSERT_THAT(client.Pull("digits", folder_.path() / "pulled"), IsOk());
  EXPECT_EQ(ReadFile(folder_.path() / "pulled").value(), checkpoint);
}

TEST_F(ClientTest, LoadsWithAConfig) {
  const client::Client client(address_);
  v1::ModelConfig config;
  config.mutable_batching()->set_max_size(5);
  ASSERT_THAT(client.Load("digits", {}, config), IsOk());
  EXPECT_EQ(client.GetModel("digits").value().max_batch_size(), 5);
}

TEST_F(ClientTest, ErrorsKeepTheirCodes) {
  const client::Client client(address_);
  EXPECT_THAT(client.Rollback("digits", {.if_current = 7}),
              Fails(absl::StatusCode::kAborted, "not version 7"));
  EXPECT_THAT(client.WithTimeout(-absl::Seconds(1)).ListModels(),
              Fails(absl::StatusCode::kDeadlineExceeded, ""));
}

}  // namespace
}  // namespace torchd::test
