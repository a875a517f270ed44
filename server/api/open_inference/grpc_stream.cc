#include "server/api/open_inference/grpc_stream.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <memory>
#include <utility>
#include <vector>

#include "core/base/status.h"
#include "core/base/text.h"
#include "server/access/slow_transfers.h"
#include "server/api/grpc/caller.h"
#include "server/api/grpc/status.h"
#include "server/api/open_inference/grpc_call.h"

namespace torchd {
namespace {

// Past these limits, the stream is not read until its client has taken some answers. An unanswered
// request is assumed to need as many bytes as the largest answer so far. Until the first answer,
// only kMaxBeforeFirstAnswer requests are read.
constexpr size_t kMaxUnsentAnswers = 256;
constexpr size_t kMaxUnsentBytes = size_t{64} << 20U;
constexpr size_t kMaxBeforeFirstAnswer = 16;

constexpr size_t kMaxOpenStreams = 4096;

}  // namespace

// Requests run concurrently, so that they can share a batch. A failure does not end the stream.
class OpenStreams::Stream final : public OpenStreamReactor {
 public:
  Stream(OpenStreams& owner, grpc::CallbackServerContext& context)
      : owner_(owner), registry_(owner.registry_), context_(context) {
    StartRead(&request_);
  }

  void Stop() {
    Advance([&]() ABSL_NO_THREAD_SAFETY_ANALYSIS { is_stopping_ = true; });
  }

  void OnReadDone(bool ok) override {
    if (ok) Submit();
    Advance([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      is_reading_ = false;
      has_read_all_ = has_read_all_ || !ok;
    });
  }

  void OnWriteDone(bool ok) override {
    if (!ok) Abandon();
    Advance([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      is_writing_ = false;
      DropFirst();
    });
  }

  void OnCancel() override { Abandon(); }
  void OnDone() override {
    {
      const absl::MutexLock lock(owner_.mutex_);
      owner_.open_.erase(this);
    }
    if (held_much_) registry_.census().NoteFreed();
    delete this;
  }

 private:
  struct Call final : OpenCall {
    explicit Call(Stream& stream) : stream(stream) {}

    void Respond(absl::StatusOr<PredictResponse> response) override {
      inference::ModelInferResponse& answer = *reply.mutable_infer_response();
      const absl::Status status = Encode(std::move(response), answer);
      if (!status.ok()) reply.set_error_message(Printable(status.message()));
      (*answer.mutable_parameters())["triton_final_response"].set_bool_param(true);
      const size_t size = reply.ByteSizeLong();
      unsent = CountUnsent(size, [&context = stream.context_] { context.TryCancel(); });
      stream.Advance([&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
        stream.unsent_bytes_ += size - std::exchange(bytes, size);
        is_answered = true;
        if (status.ok() && size > stream.largest_answer_) stream.ExpectAnswersOf(size);
      });
    }

    Stream& stream;
    inference::ModelStreamInferResponse reply;
    Unsent unsent;
    std::atomic<bool> is_submitted = false;
    // The stream's lock guards these two. `bytes` is an estimate until the reply is known.
    size_t bytes = 0;
    bool is_answered = false;
  };

  void Submit() {
    const auto call = std::make_shared<Call>(*this);
    {
      const absl::MutexLock lock(mutex_);
      if (has_ended_) return;
      call->bytes = std::max(request_.ByteSizeLong(), largest_answer_);
      unsent_bytes_ += call->bytes;
      if (unsent_bytes_ > kMaxUnsentBytes / 4) held_much_ = true;
      calls_.push_back(call);
    }
    call->Start(registry_, owner_.access_, context_, request_);
    request_ = {};
    call->is_submitted = true;
    if (is_abandoned_) registry_.Cancel(*call);
  }

  void ExpectAnswersOf(size_t size) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    largest_answer_ = size;
    for (const std::shared_ptr<Call>& call : calls_) {
      if (!call->is_answered && call->bytes < size)
        unsent_bytes_ += size - std::exchange(call->bytes, size);
    }
    if (unsent_bytes_ > kMaxUnsentBytes / 4) held_much_ = true;
  }

  void Abandon() {
    is_abandoned_ = true;
    std::vector<std::shared_ptr<Call>> calls;
    {
      const absl::MutexLock lock(mutex_);
      calls.assign(calls_.begin(), calls_.end());
    }
    for (const std::shared_ptr<Call>& call : calls) {
      if (call->is_submitted) registry_.Cancel(*call);
    }
  }

  void DropFirst() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    unsent_bytes_ -= calls_.front()->bytes;
    calls_.front()->unsent = nullptr;
    calls_.pop_front();
  }

  // Applies `change` under the lock, then starts any read, write or Finish that is due. The RPC
  // cannot end before a write claimed here has started, so the reactor stays valid until then.
  template <typename Change>
  void Advance(Change change) {
    absl::ReleasableMutexLock lock(mutex_);
    change();
    const auto has_answer = [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      return !is_writing_ && !calls_.empty() && calls_.front()->is_answered;
    };
    const bool is_abandoned = is_abandoned_;
    while (is_abandoned && has_answer()) DropFirst();
    const Call* to_write = has_answer() ? calls_.front().get() : nullptr;
    const bool has_room =
        calls_.size() < (largest_answer_ > 0 ? kMaxUnsentAnswers : kMaxBeforeFirstAnswer) &&
        unsent_bytes_ < kMaxUnsentBytes;
    const bool reads = !is_reading_ && !has_read_all_ && !is_abandoned && !is_stopping_ && has_room;
    is_writing_ = is_writing_ || to_write != nullptr;
    is_reading_ = is_reading_ || reads;
    const bool ends =
        (!is_reading_ || is_stopping_) && calls_.empty() && !std::exchange(has_ended_, true);
    const bool was_cut_short = !has_read_all_;
    if (reads) StartRead(&request_);  // under the lock, as Stop does not wait for a read
    lock.Release();
    if (to_write != nullptr) StartWrite(&to_write->reply);
    if (!ends) return;
    Finish(is_abandoned    ? grpc::Status::CANCELLED
           : was_cut_short ? grpc::Status(grpc::StatusCode::UNAVAILABLE, "torchd is stopping")
                           : grpc::Status::OK);
  }

  OpenStreams& owner_;
  Registry& registry_;
  grpc::CallbackServerContext& context_;
  inference::ModelInferRequest request_;
  std::atomic<bool> is_abandoned_ = false;
  std::atomic<bool> held_much_ = false;
  absl::Mutex mutex_;
  std::deque<std::shared_ptr<Call>> calls_ ABSL_GUARDED_BY(mutex_);  // until their replies are sent
  size_t unsent_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  bool is_reading_ ABSL_GUARDED_BY(mutex_) = true;
  bool is_writing_ ABSL_GUARDED_BY(mutex_) = false;
  bool has_read_all_ ABSL_GUARDED_BY(mutex_) = false;
  bool has_ended_ ABSL_GUARDED_BY(mutex_) = false;
  bool is_stopping_ ABSL_GUARDED_BY(mutex_) = false;
  size_t largest_answer_ ABSL_GUARDED_BY(mutex_) = 0;
};

OpenStreamReactor* OpenStreams::Start(grpc::CallbackServerContext& context) {
  const absl::Status allowed = CallerOf(access_, context).CheckForSomeModel(role::kPredict);
  if (!allowed.ok()) return new RefusedStream<OpenStreamReactor>(allowed);
  const absl::MutexLock lock(mutex_);
  if (open_.size() >= kMaxOpenStreams)
    return new RefusedStream<OpenStreamReactor>(ResourceExhausted("too many streams are open"));
  auto* stream = new Stream(*this, context);
  open_.insert(stream);
  if (is_stopping_) stream->Stop();
  return stream;
}

void OpenStreams::Stop() {
  const absl::MutexLock lock(mutex_);
  is_stopping_ = true;
  for (Stream* stream : open_) stream->Stop();
}

}  // namespace torchd
