// bench_load ADDRESS REQUEST_FILE IN_FLIGHT SECONDS: keeps that many copies of a serialised
// PredictRequest in flight, and prints the calls finished and the seconds taken.
#include <cstdlib>
#include <iostream>
#include <memory>

#include "absl/log/absl_check.h"
#include "absl/time/clock.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/generic/generic_stub.h"
#include "grpcpp/security/credentials.h"

#include "core/format/byte_source.h"

namespace {

struct Call {
  grpc::ClientContext context;
  grpc::ByteBuffer reply;
  grpc::Status status;
  std::unique_ptr<grpc::GenericClientAsyncResponseReader> reader;
};

}  // namespace

int main(int argc, char** argv) {
  ABSL_CHECK(argc == 5);
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  const auto channel =
      grpc::CreateCustomChannel(argv[1], grpc::InsecureChannelCredentials(), arguments);
  ABSL_CHECK(channel->WaitForConnected(absl::ToChronoTime(absl::Now() + absl::Seconds(10))));
  grpc::GenericStub stub(channel);
  const absl::StatusOr<std::string> bytes = torchd::ReadFile(argv[2]);
  ABSL_CHECK_OK(bytes);
  const grpc::Slice slice(*bytes);
  const grpc::ByteBuffer request(&slice, 1);

  grpc::CompletionQueue queue;
  int64_t started = 0;
  const auto start_call = [&] {
    auto* call = new Call;
    call->context.set_deadline(absl::ToChronoTime(absl::Now() + absl::Minutes(2)));
    call->reader =
        stub.PrepareUnaryCall(&call->context, "/torchd.v1.Inference/Predict", request, &queue);
    call->reader->StartCall();
    call->reader->Finish(&call->reply, &call->status, call);
    ++started;
  };
  const absl::Time start = absl::Now();
  const absl::Time end = start + absl::Seconds(std::strtod(argv[4], nullptr));
  while (started < std::strtol(argv[3], nullptr, 10)) start_call();
  for (int64_t finished = 0; finished < started; ++finished) {
    void* tag = nullptr;
    bool ok = false;
    ABSL_CHECK(queue.Next(&tag, &ok));
    const std::unique_ptr<Call> call(static_cast<Call*>(tag));
    ABSL_CHECK(call->status.ok()) << call->status.error_message();
    if (absl::Now() < end) start_call();
  }
  std::cout << started << ' ' << absl::ToDoubleSeconds(absl::Now() - start) << '\n';
}
