// bench_echo: the least that a gRPC server can do with a Predict request. Prints its port.
#include <iostream>

#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"

#include "torchd/v1/inference.grpc.pb.h"

namespace {

class Echo final : public torchd::v1::Inference::CallbackService {
 public:
  grpc::ServerUnaryReactor* Predict(grpc::CallbackServerContext* context,
                                    const torchd::v1::PredictRequest* request,
                                    torchd::v1::PredictResponse* reply) override {
    *reply->mutable_outputs() = request->inputs();
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    reactor->Finish(grpc::Status::OK);
    return reactor;
  }
};

}  // namespace

int main() {
  Echo echo;
  int port = 0;
  grpc::ServerBuilder builder;
  builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port)
      .RegisterService(&echo);
  const auto server = builder.BuildAndStart();
  if (server == nullptr) return 1;
  std::cout << port << '\n' << std::flush;
  server->Wait();
}
