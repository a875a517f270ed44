#include <functional>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"

#include "core/format/text.h"
#include "server/grpc/blocking.h"
#include "server/grpc/describe.h"
#include "server/grpc/services.h"
#include "server/grpc/transfers.h"
#include "server/repository/config_proto.h"
#include "torchd/v1/admin.grpc.pb.h"

namespace torchd {
namespace {

using Context = grpc::CallbackServerContext;
using Unary = grpc::ServerUnaryReactor;

class AdminService final : public v1::Admin::CallbackService {
 public:
  AdminService(Registry& registry, Repository& repository, const AdminOptions& options)
      : registry_(registry), repository_(repository), options_(options) {}

  Unary* ListModels(Context* context, const v1::ListModelsRequest* /*request*/,
                    v1::ListModelsResponse* reply) override {
    return Run(calls_, context->DefaultReactor(), [this, reply] {
      for (const std::shared_ptr<Model>& model : registry_.Models())
        *reply->add_models() = DescribeModel(*model, *model->status());
      return absl::OkStatus();
    });
  }

  Unary* ListVersions(Context* context, const v1::ListVersionsRequest* request,
                      v1::ListVersionsResponse* reply) override {
    return Run(calls_, context->DefaultReactor(), [this, request, reply]() -> absl::Status {
      ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, registry_.Find(request->model()));
      const std::shared_ptr<const ModelStatus> status = model->status();
      *reply->mutable_model() = DescribeModel(*model, *status);
      for (const int64_t number : status->manifest.versions) {
        ABSL_ASSIGN_OR_RETURN(const VersionRecord record, model->Record(number));
        *reply->add_versions() = DescribeVersion(record, *status);
      }
      if (const auto& stack = status->manifest.activations; stack.size() > 1)
        reply->set_rollback_version(stack[stack.size() - 2]);
      return absl::OkStatus();
    });
  }

  Unary* LoadModel(Context* context, const v1::LoadModelRequest* request,
                   v1::LoadModelResponse* reply) override {
    return Run(calls_, context->DefaultReactor(),
               [this, context, request, reply]() -> absl::Status {
                 const absl::StatusOr<ModelConfig> config = FromProto(request->config());
                 ABSL_RETURN_IF_ERROR(Annotate(config.status(), "config"));
                 return ReportChange(request->model(),
                                     repository_.Load(std::string(request->model()),
                                                      request->has_config() ? &*config : nullptr,
                                                      OptionsOf(*request, *context)),
                                     *reply->mutable_change());
               });
  }

  Unary* UnloadModel(Context* context, const v1::UnloadModelRequest* request,
                     v1::UnloadModelResponse* reply) override {
    return Change(context, request, reply, &Model::Unload);
  }

  Unary* Rollback(Context* context, const v1::RollbackRequest* request,
                  v1::RollbackResponse* reply) override {
    return Change(context, request, reply, &Model::Rollback);
  }

  Unary* SetRouting(Context* context, const v1::SetRoutingRequest* request,
                    v1::SetRoutingResponse* reply) override {
    return Change(
        context, request, reply,
        [request](Model& model, const ChangeOptions& options) -> absl::StatusOr<ChangeResult> {
          if (request->has_activate()) return model.Activate(request->activate(), options);
          if (request->resume()) return model.Resume(options);
          return absl::InvalidArgumentError("set either `activate` or `resume`");
        });
  }

  grpc::ServerReadReactor<v1::UploadStateDictRequest>* UploadStateDict(
      Context* context, v1::UploadStateDictResponse* reply) override {
    auto* stream = new BlockingReader<v1::UploadStateDictRequest>(*context);
    return Run(transfers_, stream, [this, stream, reply] {
      return ReceiveStateDict(registry_, options_.max_upload_bytes, *stream, *reply);
    });
  }

  grpc::ServerWriteReactor<v1::DownloadStateDictResponse>* DownloadStateDict(
      Context* context, const v1::DownloadStateDictRequest* request) override {
    auto* stream = new BlockingWriter<v1::DownloadStateDictResponse>(*context);
    return Run(transfers_, stream,
               [this, stream, request] { return SendStateDict(registry_, *request, *stream); });
  }

  Unary* InspectModule(Context* context, const v1::InspectModuleRequest* request,
                       v1::InspectModuleResponse* reply) override {
    return Run(calls_, context->DefaultReactor(), [this, request, reply]() -> absl::Status {
      ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, registry_.Find(request->model()));
      ABSL_ASSIGN_OR_RETURN(const ModuleReport report, model->InspectModule(request->version()));
      *reply = DescribeModule(report, *model->status());
      return absl::OkStatus();
    });
  }

  grpc::ServerWriteReactor<v1::ExportModuleResponse>* ExportModule(
      Context* context, const v1::ExportModuleRequest* request) override {
    auto* stream = new BlockingWriter<v1::ExportModuleResponse>(*context);
    return Run(transfers_, stream,
               [this, stream, request] { return SendModule(registry_, *request, *stream); });
  }

 private:
  template <typename Reactor, typename Handler>
  Reactor* Run(BackgroundPool& pool, Reactor* reactor, Handler handler) {
    if (options_.allowed) return RunBlocking(pool, reactor, std::move(handler));
    reactor->Finish(
        {grpc::StatusCode::PERMISSION_DENIED,
         "admin calls and downloads are off, because torchd listens beyond loopback; on a "
         "network that you trust, start it with --insecure-admin"});
    return reactor;
  }

  template <typename Request, typename Reply, typename Action>
  Unary* Change(Context* context, const Request* request, Reply* reply, Action action) {
    return Run(calls_, context->DefaultReactor(),
               [this, context, request, reply, action]() -> absl::Status {
                 ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model,
                                       registry_.Find(request->model()));
                 return ReportChange(model->name(),
                                     std::invoke(action, *model, OptionsOf(*request, *context)),
                                     *reply->mutable_change());
               });
  }

  Registry& registry_;
  Repository& repository_;
  const AdminOptions options_;
  // Apart, so that stalled transfers cannot keep a rollback out.
  BackgroundPool calls_{"torchd-admin", 32};
  BackgroundPool transfers_{"torchd-transfer", 16};
};

}  // namespace

std::unique_ptr<grpc::Service> MakeAdminService(Registry& registry, Repository& repository,
                                                const AdminOptions& options) {
  return std::make_unique<AdminService>(registry, repository, options);
}

}  // namespace torchd
