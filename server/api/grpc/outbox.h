// Sends replies that are ready at nearly the same time together.
#pragma once

#include <memory>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "grpc/event_engine/event_engine.h"
#include "grpcpp/support/server_callback.h"

namespace torchd {

// Finishing a call from a worker wakes a gRPC thread and writes to the socket, which together cost
// more than a small model's run. Under load this does both once for many replies. Thread-safe.
class Outbox : public std::enable_shared_from_this<Outbox> {
 public:
  // Finishes the call with OK. With `more_soon`, the reply may wait for the next one, for at most a
  // millisecond or two (the resolution of gRPC's timers).
  void Send(grpc::ServerUnaryReactor& reactor, bool more_soon);

 private:
  void Flush();

  const std::shared_ptr<grpc_event_engine::experimental::EventEngine> engine_ =
      grpc_event_engine::experimental::GetDefaultEventEngine();
  absl::Mutex mutex_;
  std::vector<grpc::ServerUnaryReactor*> waiting_ ABSL_GUARDED_BY(mutex_);
  bool timer_set_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace torchd
