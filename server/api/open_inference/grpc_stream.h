#pragma once

#include <set>

#include "absl/synchronization/mutex.h"
#include "grpcpp/server_context.h"
#include "grpcpp/support/server_callback.h"
#include "inference/service.pb.h"

#include "core/serving/registry.h"
#include "server/access/access.h"

namespace torchd {

using OpenStreamReactor =
    grpc::ServerBidiReactor<inference::ModelInferRequest, inference::ModelStreamInferResponse>;

// The open ModelStreamInfer calls. Thread-safe. REQUIRES: this object outlives the calls.
class OpenStreams {
 public:
  OpenStreams(Registry& registry, const Access& access) : registry_(registry), access_(access) {}

  // The reactor deletes itself.
  OpenStreamReactor* Start(grpc::CallbackServerContext& context);

  // Ends every stream, including any opened later, once it has answered the requests it has read.
  void Stop();

 private:
  class Stream;

  Registry& registry_;
  const Access& access_;
  absl::Mutex mutex_;
  std::set<Stream*> open_ ABSL_GUARDED_BY(mutex_);
  bool is_stopping_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace torchd
