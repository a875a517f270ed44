// The Open Inference Protocol's gRPC service.
#include <string>
#include <utility>
#include <vector>

#include "inference/service.grpc.pb.h"

#include "server/api/grpc/blocking.h"
#include "server/api/grpc/caller.h"
#include "server/api/grpc/outbox.h"
#include "server/api/grpc/predict_codec.h"
#include "server/api/open_inference/grpc_call.h"
#include "server/api/open_inference/grpc_stream.h"
#include "server/api/services.h"

namespace torchd {
namespace {

class InferReactor final : public grpc::ServerUnaryReactor, public OpenCall {
 public:
  InferReactor(Registry& registry, Outbox& outbox, grpc::CallbackServerContext& context,
               inference::ModelInferResponse& reply)
      : registry_(registry), outbox_(outbox), server_context_(context), reply_(reply) {}

  void OnCancel() override { registry_.Cancel(*this); }
  void OnDone() override { delete this; }

 private:
  void Respond(absl::StatusOr<PredictResponse> response) override {
    const bool more_soon = response.ok() && response->more_soon;
    const absl::Status status = Encode(std::move(response), reply_);
    unsent_ = CountReply(server_context_, reply_);
    status.ok() ? outbox_.Send(*this, more_soon) : grpc::ServerUnaryReactor::Finish(ToGrpc(status));
  }

  Registry& registry_;
  Outbox& outbox_;
  grpc::CallbackServerContext& server_context_;
  inference::ModelInferResponse& reply_;
  Unsent unsent_;
};

class OpenService final : public inference::GRPCInferenceService::CallbackService {
  using Context = grpc::CallbackServerContext;
  using Unary = grpc::ServerUnaryReactor;

 public:
  OpenService(const oip::Catalog& catalog, OpenStreams& streams, const Access& access)
      : catalog_(catalog), streams_(streams), access_(access) {}

  Unary* ServerLive(Context* context, const inference::ServerLiveRequest* /*request*/,
                    inference::ServerLiveResponse* reply) override {
    reply->set_live(true);
    return Done(context);
  }

  Unary* ServerReady(Context* context, const inference::ServerReadyRequest* /*request*/,
                     inference::ServerReadyResponse* reply) override {
    reply->set_ready(catalog_.ServerReady());
    return Done(context);
  }

  Unary* ModelReady(Context* context, const inference::ModelReadyRequest* request,
                    inference::ModelReadyResponse* reply) override {
    const Caller caller = CallerOf(access_, *context);
    reply->set_ready(catalog_.Find(caller, request->name(), request->version()).ok());
    return Done(context, caller.Check(role::kAny, request->name()));
  }

  Unary* ServerMetadata(Context* context, const inference::ServerMetadataRequest* /*request*/,
                        inference::ServerMetadataResponse* reply) override {
    *reply = oip::Catalog::ServerMetadata();
    return Done(context, CallerOf(access_, *context).CheckForSomeModel(role::kAny));
  }

  Unary* ModelMetadata(Context* context, const inference::ModelMetadataRequest* request,
                       inference::ModelMetadataResponse* reply) override {
    return Done(context,
                catalog_.Metadata(CallerOf(access_, *context), request->name(), request->version()),
                reply);
  }

  Unary* ModelConfig(Context* context, const inference::ModelConfigRequest* request,
                     inference::ModelConfigResponse* reply) override {
    return Done(context,
                catalog_.Config(CallerOf(access_, *context), request->name(), request->version()),
                reply->mutable_config());
  }

  Unary* ModelStatistics(Context* context, const inference::ModelStatisticsRequest* request,
                         inference::ModelStatisticsResponse* reply) override {
    return Done(
        context,
        catalog_.Statistics(CallerOf(access_, *context), request->name(), request->version()),
        reply);
  }

  Unary* ModelInfer(Context* context, const inference::ModelInferRequest* request,
                    inference::ModelInferResponse* reply) override {
    auto* reactor = new InferReactor(catalog_.registry(), *outbox_, *context, *reply);
    // gRPC made the message for this call alone.
    reactor->Start(catalog_.registry(), access_, *context,
                   const_cast<inference::ModelInferRequest&>(*request));
    return reactor;
  }

  OpenStreamReactor* ModelStreamInfer(Context* context) override {
    return streams_.Start(*context);
  }

  Unary* RepositoryIndex(Context* context, const inference::RepositoryIndexRequest* request,
                         inference::RepositoryIndexResponse* reply) override {
    return Done(context, catalog_.Index(CallerOf(access_, *context), request->ready()), reply);
  }

  Unary* RepositoryModelLoad(Context* context, const inference::RepositoryModelLoadRequest* request,
                             inference::RepositoryModelLoadResponse* /*reply*/) override {
    return Change(context, request->model_name(), [this, request](const ChangeOptions& options) {
      std::vector<std::string> parameters;
      for (const auto& [name, value] : request->parameters()) parameters.push_back(name);
      return catalog_.Load(std::string(request->model_name()), parameters, options);
    });
  }

  Unary* RepositoryModelUnload(Context* context,
                               const inference::RepositoryModelUnloadRequest* request,
                               inference::RepositoryModelUnloadResponse* /*reply*/) override {
    return Change(context, request->model_name(), [this, request](const ChangeOptions& options) {
      return catalog_.Unload(std::string(request->model_name()), options);
    });
  }

 private:
  static Unary* Done(Context* context, const absl::Status& status = absl::OkStatus()) {
    Unary* reactor = context->DefaultReactor();
    reactor->Finish(ToGrpc(status));
    return reactor;
  }

  template <typename Reply>
  static Unary* Done(Context* context, absl::StatusOr<Reply> result, Reply* reply) {
    if (!result.ok()) return Done(context, result.status());
    *reply = *std::move(result);
    return Done(context);
  }

  template <typename Action>
  Unary* Change(Context* context, std::string_view model, Action action) {
    const Caller caller = CallerOf(access_, *context);
    if (const absl::Status allowed = caller.Check(role::kAdmin, model); !allowed.ok())
      return Done(context, allowed);
    return RunBlocking(changes_, context->DefaultReactor(), [context, caller, action] {
      return action(
          {.author = caller.Author(), .abandoned = [context] { return context->IsCancelled(); }});
    });
  }

  const oip::Catalog& catalog_;
  OpenStreams& streams_;
  const Access& access_;
  const std::shared_ptr<Outbox> outbox_ = std::make_shared<Outbox>();
  BackgroundPool changes_{"torchd-admin", 32};
};

}  // namespace

std::unique_ptr<grpc::Service> MakeOpenService(const oip::Catalog& catalog, OpenStreams& streams,
                                               const Access& access) {
  return std::make_unique<OpenService>(catalog, streams, access);
}

}  // namespace torchd
