#include "server/api/native/predict_stream.h"

#include <atomic>
#include <memory>
#include <optional>
#include <utility>

#include "absl/synchronization/mutex.h"

#include "server/api/grpc/caller.h"
#include "server/api/grpc/predict_codec.h"
#include "server/api/grpc/status.h"

namespace torchd {
namespace {

// Reads, runs and writes in strict turns, so a stream holds one request however fast its client is.
class Reactor final : public PredictStreamReactor {
 public:
  Reactor(Registry& registry, const Access& access, grpc::CallbackServerContext& context)
      : registry_(registry), access_(access), context_(context) {
    const absl::Status allowed = CallerOf(access, context).CheckForSomeModel(role::kPredict);
    allowed.ok() ? StartRead(&request_) : Finish(ToGrpc(allowed));
  }

  void OnReadDone(bool ok) override {
    if (!ok) {
      End(context_.IsCancelled() ? absl::CancelledError() : absl::OkStatus());
      return;
    }
    const auto call = std::make_shared<Call>(*this);
    call->request.stream = &*stream_;
    call->id = RequestIdOf(context_, request_.request_id());
    if (model_.empty()) model_ = request_.model();
    if (const absl::Status allowed = CheckMayPredict(access_, context_, model_); !allowed.ok()) {
      call->request.model = model_;
      registry_.Deny(*call, allowed);
      return;
    }
    const absl::Status decoded =
        Decode(context_, std::exchange(request_, {}), registry_.budget(), call->request);
    {
      const absl::MutexLock lock(mutex_);
      call_ = call;
    }
    // gRPC calls OnDone only after this has returned, so the reactor outlives a quick answer.
    decoded.ok() ? registry_.Predict(*call) : registry_.Refuse(*call, decoded);
    call->submitted = true;
    if (cancelled_) registry_.Cancel(*call);
  }

  void OnWriteDone(bool ok) override {
    unsent_ = nullptr;
    reply_.Clear();
    ok ? StartRead(&request_) : End(absl::CancelledError());
  }

  void OnCancel() override {
    cancelled_ = true;
    std::shared_ptr<Call> call;
    {
      const absl::MutexLock lock(mutex_);
      call = call_;
    }
    if (call != nullptr && call->submitted) registry_.Cancel(*call);
  }

  void OnDone() override { delete this; }

 private:
  struct Call final : PredictCall {
    explicit Call(Reactor& reactor) : reactor(reactor) {}

    void Respond(absl::StatusOr<PredictResponse> response) override {
      reactor.reply_.set_model(request.model);
      const absl::Status status =
          response.ok() ? Encode(*response, reactor.reply_) : response.status();
      response = absl::CancelledError();  // lets go of the outputs before the client can see them
      reactor.unsent_ = CountReply(reactor.context_, reactor.reply_);
      status.ok() ? reactor.StartWrite(&reactor.reply_) : reactor.End(status);
    }

    std::string Id() const override { return id; }

    Reactor& reactor;
    std::string id;
    std::atomic<bool> submitted = false;
  };

  // Destroys the Stream first, so that its max_streams slot is free when the client sees the end.
  void End(const absl::Status& status) {
    stream_.reset();
    Finish(ToGrpc(status));
  }

  Registry& registry_;
  const Access& access_;
  grpc::CallbackServerContext& context_;
  std::string model_;  // the first request's
  std::optional<Stream> stream_{std::in_place};
  v1::PredictRequest request_;
  v1::PredictResponse reply_;
  Unsent unsent_;
  std::atomic<bool> cancelled_ = false;
  absl::Mutex mutex_;
  std::shared_ptr<Call> call_ ABSL_GUARDED_BY(mutex_);  // the latest
};

}  // namespace

PredictStreamReactor* StartPredictStream(Registry& registry, const Access& access,
                                         grpc::CallbackServerContext& context) {
  return new Reactor(registry, access, context);
}

}  // namespace torchd
