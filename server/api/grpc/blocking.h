// Runs blocking handlers on background threads, so that no gRPC thread waits for a disk or a swap.
#pragma once

#include <optional>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "grpcpp/server_context.h"
#include "grpcpp/support/server_callback.h"

#include "core/base/status.h"
#include "core/tensor/background_pool.h"
#include "core/tensor/errors.h"
#include "server/api/grpc/status.h"

namespace torchd {

// Finishes `reactor` with what `handler` returns, or at once if the pool is busy.
template <typename Reactor, typename Handler>
Reactor* RunBlocking(BackgroundPool& pool, Reactor* reactor, Handler handler) {
  if (!pool.TryStart([reactor, handler = std::move(handler)] {
        reactor->Finish(ToGrpc(CatchErrors(handler)));
      })) {
    reactor->Finish(
        ToGrpc(ResourceExhausted("too many calls of this kind are running; try again later")));
  }
  return reactor;
}

// A streaming reactor whose operations a thread can wait for. It deletes itself when the call ends.
template <typename Reactor>
class BlockingStream : public Reactor {
 public:
  // A client that stalls for this long loses its call, and with it the thread.
  static constexpr absl::Duration kStallLimit = absl::Seconds(60);

  explicit BlockingStream(grpc::CallbackServerContext& context) : context_(context) {}

  const grpc::CallbackServerContext& context() const { return context_; }

  void OnDone() override { delete this; }

 protected:
  void Complete(bool ok) {
    const absl::MutexLock lock(mutex_);
    result_ = ok;
  }

  bool Await() {
    const absl::Condition completed(
        +[](std::optional<bool>* result) { return result->has_value(); }, &result_);
    const bool in_time = mutex_.LockWhenWithTimeout(completed, kStallLimit);
    mutex_.unlock();
    if (!in_time) context_.TryCancel();
    const absl::MutexLock lock(mutex_, completed);
    return std::exchange(result_, std::nullopt).value_or(false);
  }

 private:
  grpc::CallbackServerContext& context_;
  absl::Mutex mutex_;
  std::optional<bool> result_ ABSL_GUARDED_BY(mutex_);
};

template <typename Message>
class BlockingReader final : public BlockingStream<grpc::ServerReadReactor<Message>> {
 public:
  using BlockingStream<grpc::ServerReadReactor<Message>>::BlockingStream;

  // False at the stream's end, whether the client closed it or went away.
  bool Read(Message& message) {
    this->StartRead(&message);
    return this->Await();
  }

  void OnReadDone(bool ok) override { this->Complete(ok); }
};

template <typename Message>
class BlockingWriter final : public BlockingStream<grpc::ServerWriteReactor<Message>> {
 public:
  using BlockingStream<grpc::ServerWriteReactor<Message>>::BlockingStream;

  absl::Status Write(const Message& message) {
    this->StartWrite(&message);
    return this->Await() ? absl::OkStatus() : absl::CancelledError("the client went away");
  }

  void OnWriteDone(bool ok) override { this->Complete(ok); }
};

}  // namespace torchd
