#include <array>
#include <functional>
#include <utility>

#include "google/protobuf/arena.h"
#include "grpcpp/support/message_allocator.h"

#include "core/base/status.h"
#include "server/api/grpc/blocking.h"
#include "server/api/grpc/caller.h"
#include "server/api/grpc/outbox.h"
#include "server/api/grpc/predict_codec.h"
#include "server/api/native/describe.h"
#include "server/api/native/predict_stream.h"
#include "server/api/services.h"
#include "torchd/v1/inference.grpc.pb.h"

namespace torchd {
namespace {

class PredictReactor final : public grpc::ServerUnaryReactor, public PredictCall {
 public:
  PredictReactor(Registry& registry, const Access& access, Outbox& outbox,
                 grpc::CallbackServerContext& context, const v1::PredictRequest& proto,
                 v1::PredictResponse& reply)
      : registry_(registry), outbox_(outbox), context_(context), proto_(proto), reply_(reply) {
    if (const absl::Status allowed = CheckMayPredict(access, context, proto.model());
        !allowed.ok()) {
      request.model = proto.model();
      registry.Deny(*this, allowed);
      return;
    }
    const absl::Status decoded = Decode(context, proto, registry.budget(), request);
    // ArenaAllocator owns the message, so it is safe to modify. Left alone, it would hold a second
    // copy of the inputs while the request waits.
    const_cast<v1::PredictRequest&>(proto).clear_inputs();
    decoded.ok() ? registry.Predict(*this) : registry.Refuse(*this, decoded);
  }

  void OnCancel() override { registry_.Cancel(*this); }
  void OnDone() override { delete this; }

 private:
  std::string Id() const override { return RequestIdOf(context_, proto_.request_id()); }

  void Respond(absl::StatusOr<PredictResponse> response) override {
    reply_.set_model(request.model);
    const absl::Status status = response.ok() ? Encode(*response, reply_) : response.status();
    const bool more_soon = response.ok() && response->more_soon;
    response = absl::CancelledError();  // lets go of the outputs before the client can see them
    if (status.ok()) {
      unsent_ = CountReply(context_, reply_);
      outbox_.Send(*this, more_soon);
    } else {
      grpc::ServerUnaryReactor::Finish(ToGrpc(status));
    }
  }

  Registry& registry_;
  Outbox& outbox_;
  grpc::CallbackServerContext& context_;
  const v1::PredictRequest& proto_;
  v1::PredictResponse& reply_;
  Unsent unsent_;
};

// Puts a call's two messages, and all their small parts, in one allocation.
class ArenaAllocator final
    : public grpc::MessageAllocator<v1::PredictRequest, v1::PredictResponse> {
  using Holder = grpc::MessageHolder<v1::PredictRequest, v1::PredictResponse>;

  class Messages final : public Holder {
   public:
    Messages() {
      set_request(google::protobuf::Arena::Create<v1::PredictRequest>(&arena_));
      set_response(google::protobuf::Arena::Create<v1::PredictResponse>(&arena_));
    }
    void Release() override { delete this; }

   private:
    // Sized so that the whole object is small enough for malloc's thread cache.
    alignas(8) std::array<char, 832> block_;
    google::protobuf::Arena arena_{block_.data(), block_.size()};
  };

 public:
  Holder* AllocateMessages() override { return new Messages; }
};

absl::Status DescribeForClient(Registry& registry, const v1::GetModelRequest& request,
                               bool may_read, v1::GetModelResponse& reply) {
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, registry.Find(request.model()));
  const std::shared_ptr<const ModelStatus> status = model->status();
  *reply.mutable_model() = DescribeModel(*model, *status);
  const absl::StatusOr<int64_t> resolved =
      status->Resolve(request.version(), std::string(request.label()));
  ABSL_RETURN_IF_ERROR(model->ForModel(resolved.status()));
  const int64_t number = *resolved;
  if (number == 0) return absl::OkStatus();
  const std::shared_ptr<LiveVersion> live = status->Resident(number);
  ABSL_ASSIGN_OR_RETURN(VersionRecord record,
                        live != nullptr ? live->version.record : model->Record(number));
  record = model->files().WithSha256(std::move(record), status->manifest, may_read);
  *reply.mutable_version() = DescribeVersion(*model, record, *status);
  if (live == nullptr) return absl::OkStatus();
  const Version& version = live->version;
  for (const Signature& signature : version.interface.signatures()) {
    v1::MethodInfo& method = *reply.add_methods() = DescribeMethod(signature);
    if (const Task* task = version.interface.TaskOf(signature.method))
      method.mutable_labels()->Assign(task->labels.begin(), task->labels.end());
  }
  reply.set_weight_bytes(static_cast<int64_t>(version.WeightBytes()));
  reply.set_device(version.config->device);
  reply.set_optimization(version.optimization);
  for (std::string& warning : version.Warnings()) reply.add_warnings(std::move(warning));
  for (std::string& note : model->folder_notes.Get()) reply.add_warnings(std::move(note));
  for (std::string& kind : version.interface.kinds().Names()) reply.add_kinds(std::move(kind));
  if (live->batching->AnyPossible()) reply.set_max_batch_size(version.config->batching.max_size);
  return absl::OkStatus();
}

class InferenceService final : public v1::Inference::CallbackService {
 public:
  InferenceService(Registry& registry, const Access& access)
      : registry_(registry), access_(access) {
    SetMessageAllocatorFor_Predict(&allocator_);
  }

  grpc::ServerUnaryReactor* Predict(grpc::CallbackServerContext* context,
                                    const v1::PredictRequest* request,
                                    v1::PredictResponse* reply) override {
    return new PredictReactor(registry_, access_, *outbox_, *context, *request, *reply);
  }

  PredictStreamReactor* PredictStream(grpc::CallbackServerContext* context) override {
    return StartPredictStream(registry_, access_, *context);
  }

  grpc::ServerUnaryReactor* GetModel(grpc::CallbackServerContext* context,
                                     const v1::GetModelRequest* request,
                                     v1::GetModelResponse* reply) override {
    const auto describe = [this, request, reply](bool may_read) {
      return DescribeForClient(registry_, *request, may_read, *reply);
    };
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    if (const absl::Status allowed =
            CallerOf(access_, *context).Check(role::kAny, request->model());
        !allowed.ok()) {
      reactor->Finish(ToGrpc(allowed));
      return reactor;
    }
    // Clients ask for the current version freely, so only a call that needs the disk waits.
    const absl::StatusOr<std::shared_ptr<Model>> model = registry_.Find(request->model());
    if (model.ok()) {
      const std::shared_ptr<const ModelStatus> status = (*model)->status();
      const auto number = status->Resolve(request->version(), std::string(request->label()));
      const std::shared_ptr<LiveVersion> live = status->Resident(number.value_or(0));

      if (number.ok() && (live == nullptr || live->version.record.digest().empty()))
        return RunBlocking(readers_, reactor, std::bind_front(describe, /*may_read=*/true));
    }
    reactor->Finish(ToGrpc(describe(/*may_read=*/false)));
    return reactor;
  }

 private:
  Registry& registry_;
  const Access& access_;
  ArenaAllocator allocator_;
  const std::shared_ptr<Outbox> outbox_ = std::make_shared<Outbox>();
  BackgroundPool readers_{"torchd-reader", 16};
};

}  // namespace

std::unique_ptr<grpc::Service> MakeInferenceService(Registry& registry, const Access& access) {
  return std::make_unique<InferenceService>(registry, access);
}

}  // namespace torchd
