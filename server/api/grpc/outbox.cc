#include "server/api/grpc/outbox.h"

#include <chrono>
#include <utility>

namespace torchd {
namespace {

constexpr size_t kMaxWaiting = 32;
constexpr std::chrono::microseconds kMaxDelay(500);

}  // namespace

void Outbox::Send(grpc::ServerUnaryReactor& reactor, bool more_soon) {
  absl::ReleasableMutexLock lock(mutex_);
  if (!more_soon && waiting_.empty()) {
    lock.Release();
    reactor.Finish(grpc::Status::OK);
    return;
  }
  waiting_.push_back(&reactor);
  if (more_soon && waiting_.size() < kMaxWaiting) {
    if (std::exchange(timer_set_, true)) return;
    lock.Release();
    engine_->RunAfter(kMaxDelay, [self = shared_from_this()] { self->Flush(); });
    return;
  }
  auto send = [replies = std::exchange(waiting_, {})] {
    for (grpc::ServerUnaryReactor* reply : replies) reply->Finish(grpc::Status::OK);
  };
  lock.Release();
  // On gRPC's own thread, the socket writes happen once, after all the calls have finished.
  engine_->Run(std::move(send));
}

void Outbox::Flush() {
  absl::ReleasableMutexLock lock(mutex_);
  timer_set_ = false;
  const std::vector<grpc::ServerUnaryReactor*> replies = std::exchange(waiting_, {});
  lock.Release();
  for (grpc::ServerUnaryReactor* reply : replies) reply->Finish(grpc::Status::OK);
}

}  // namespace torchd
