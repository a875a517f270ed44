// bench_load: replays serialised requests in rotation against any unary gRPC method. It prints the
// calls answered, the calls failed, the seconds taken, p50 and p99 in milliseconds, and the calls
// refused with RESOURCE_EXHAUSTED and their p99.
#include <algorithm>
#include <chrono>
#include <cstring>
#include <iostream>
#include <memory>
#include <random>
#include <thread>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/log/absl_check.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/generic/generic_stub.h"
#include "grpcpp/security/credentials.h"

#include "core/format/byte_source.h"

namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

struct Options {
  std::string address, method, requests;
  double seconds = 1;
  int in_flight = 1;
  double rate = 0;
  int connections = 1;
  double deadline = 120;
};

struct Call {
  Clock::time_point due;
  grpc::ClientContext context;
  grpc::ByteBuffer reply;
  grpc::Status status;
  std::unique_ptr<grpc::GenericClientAsyncResponseReader> reader;
};

double Percentile(std::vector<double> seconds, size_t rank) {
  std::ranges::sort(seconds);
  return seconds.empty() ? 0 : seconds[seconds.size() * rank / 100] * 1e3;
}

class Load {
 public:
  explicit Load(const Options& options) : options_(options) {
    grpc::ChannelArguments arguments;
    arguments.SetMaxReceiveMessageSize(-1);
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
    arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
    for (int i = 0; i < options.connections; ++i) {
      const auto channel =
          grpc::CreateCustomChannel(options.address, grpc::InsecureChannelCredentials(), arguments);
      ABSL_CHECK(
          channel->WaitForConnected(std::chrono::system_clock::now() + std::chrono::seconds(10)));
      stubs_.emplace_back(channel);
    }
    const std::string file = torchd::ReadFile(options.requests).value();
    for (std::string_view rest = file; !rest.empty();) {
      uint32_t size = 0;
      std::memcpy(&size, rest.data(), sizeof(size));
      const grpc::Slice slice(std::string(rest.substr(sizeof(size), size)));
      requests_.emplace_back(&slice, 1);
      rest.remove_prefix(sizeof(size) + size);
    }
  }

  void Run() {
    const Clock::time_point start = Clock::now();
    end_ = start + std::chrono::duration_cast<Clock::duration>(Seconds(options_.seconds));
    if (options_.rate > 0) {
      const std::jthread sender(&Load::SendOnSchedule, this);
      while (Receive()) {
      }
    } else {
      for (int i = 0; i < options_.in_flight; ++i) Send(start);
      for (size_t finished = 0; finished < sent_ && Receive(); ++finished) {
        if (const Clock::time_point now = Clock::now(); now < end_) Send(now);
      }
    }
    const Seconds taken = Clock::now() - start;
    ABSL_CHECK(!latencies_.empty()) << last_error_;
    std::cout << latencies_.size() << ' ' << sent_ - latencies_.size() << ' ' << taken.count()
              << ' ' << Percentile(latencies_, 50) << ' ' << Percentile(latencies_, 99) << ' '
              << refusals_.size() << ' ' << Percentile(refusals_, 99) << '\n';
  }

 private:
  void Send(Clock::time_point due) {
    auto* call = new Call{.due = due};
    call->context.set_deadline(
        std::chrono::system_clock::now() +
        std::chrono::duration_cast<std::chrono::microseconds>(Seconds(options_.deadline)));
    call->reader = stubs_[sent_ % stubs_.size()].PrepareUnaryCall(
        &call->context, options_.method, requests_[sent_ % requests_.size()], &queue_);
    ++sent_;
    call->reader->StartCall();
    call->reader->Finish(&call->reply, &call->status, call);
  }

  // Open loop: a call's latency counts from when it was due, however slow the others were.
  void SendOnSchedule() {
    std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): one schedule for all
    std::exponential_distribution<double> gap(options_.rate);
    for (Clock::time_point due = Clock::now(); due < end_;
         due += std::chrono::duration_cast<Clock::duration>(Seconds(gap(random)))) {
      std::this_thread::sleep_until(due);
      Send(due);
    }
    queue_.Shutdown();
  }

  bool Receive() {
    void* tag = nullptr;
    bool ok = false;
    if (!queue_.Next(&tag, &ok)) return false;
    const std::unique_ptr<Call> call(static_cast<Call*>(tag));
    const double seconds = Seconds(Clock::now() - call->due).count();
    if (call->status.ok()) {
      latencies_.push_back(seconds);
    } else {
      if (call->status.error_code() == grpc::RESOURCE_EXHAUSTED) refusals_.push_back(seconds);
      last_error_ = call->status.error_message();
    }
    return true;
  }

  const Options options_;
  std::vector<grpc::GenericStub> stubs_;
  std::vector<grpc::ByteBuffer> requests_;
  grpc::CompletionQueue queue_;
  Clock::time_point end_;
  size_t sent_ = 0;
  std::vector<double> latencies_;
  std::vector<double> refusals_;
  std::string last_error_;
};

}  // namespace

int main(int argc, char** argv) {
  try {
    Options options;
    CLI::App app;
    app.add_option("address", options.address)->required();
    app.add_option("method", options.method)->required();
    app.add_option("requests", options.requests, "Each after its size in 4 bytes")->required();
    app.add_option("--seconds", options.seconds);
    app.add_option("--in-flight", options.in_flight);
    app.add_option("--rate", options.rate, "Poisson arrivals each second, in place of --in-flight");
    app.add_option("--connections", options.connections);
    app.add_option("--deadline", options.deadline, "Of each call, in seconds");
    CLI11_PARSE(app, argc, argv);
    Load(options).Run();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
