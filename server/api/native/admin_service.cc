#include <functional>
#include <optional>
#include <ranges>
#include <string>
#include <utility>

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/serving/planners.h"
#include "core/store/compaction.h"
#include "core/transfer/chunk_index.h"
#include "server/api/grpc/blocking.h"
#include "server/api/grpc/caller.h"
#include "server/api/native/changes.h"
#include "server/api/native/choose_files.h"
#include "server/api/native/describe.h"
#include "server/api/native/senders.h"
#include "server/api/native/uploads.h"
#include "server/api/services.h"
#include "server/config/config_proto.h"
#include "server/folder/model_files.h"
#include "server/metrics/memory.h"
#include "torchd/v1/admin.grpc.pb.h"

namespace torchd {
namespace {

using Context = grpc::CallbackServerContext;
using Unary = grpc::ServerUnaryReactor;

// How long ListVersions goes on working out the digests that partial pushes left out.
constexpr absl::Duration kTimeForDigests = absl::Seconds(10);

bool IsWorthIndexing(const Model& model, const v1::Change& upload) {
  const absl::StatusOr<VersionRecord> record = model.Record(upload.version());
  if (!record.ok() || record->checkpoint.empty()) return false;
  return std::cmp_greater_equal(upload.received_bytes() + upload.reused_bytes(),
                                record->checkpoint.back().size / 2);
}

absl::StatusOr<ChangeResult> Reroute(Model& model, const v1::SetRoutingRequest& request,
                                     const ChangeOptions& options) {
  const auto share = [](const v1::Share& given) { return Share{given.version(), given.percent()}; };
  const auto commit = [&](const Change& change) { return model.Commit(change, options); };
  if (request.has_activate()) return commit(changes::Activate(request.activate()));
  if (request.resume()) return commit(changes::Resume());
  if (request.has_label())
    return commit(changes::Label(std::string(request.label().name()), request.label().version()));
  if (request.has_canary()) return commit(changes::Canary(share(request.canary())));
  if (request.has_shadow()) return commit(changes::Shadow(share(request.shadow())));
  return InvalidArgument("set one of `activate`, `resume`, `label`, `canary` and `shadow`");
}

absl::Status DescribeVersions(Model& model, v1::ListVersionsResponse& reply) {
  const std::shared_ptr<const ModelStatus> status = model.status();
  *reply.mutable_model() = DescribeModel(model, *status);
  std::vector<VersionRecord> records;
  for (const int64_t number : status->manifest.versions) {
    const absl::StatusOr<VersionRecord> record = model.Record(number);
    if (absl::IsNotFound(record.status()) || (!record.ok() && model.status() != status))
      continue;  // it has just been removed
    // One record that is damaged, or out of reach, must not hide the others.
    if (!absl::IsDataLoss(record.status()) && !absl::IsUnavailable(record.status())) {
      ABSL_RETURN_IF_ERROR(record.status());
    }
    const VersionRecord unread{.number = number, .message = std::string(record.status().message())};
    records.push_back(record.value_or(unread));
  }
  const absl::Time enough = absl::Now() + kTimeForDigests;
  SharedBytes
      last_read;  // stays open, so that the next file need not download the blobs that they share
  for (VersionRecord& record : std::views::reverse(records)) {
    record = model.files().WithSha256(std::move(record), status->manifest, /*may_read=*/false);
    if (record.checkpoint.empty() || !record.digest().empty() || absl::Now() >= enough) continue;
    last_read = model.files().stored().Open(record.checkpoint[0]).value_or(nullptr);
    if (last_read != nullptr)
      record = model.files().WithSha256(std::move(record), status->manifest, /*may_read=*/true);
  }
  DiskUsage stored;
  for (const VersionRecord& record : records) {
    v1::VersionInfo& info = *reply.add_versions() = DescribeVersion(model, record, *status);
    info.set_added_bytes(static_cast<int64_t>(stored.Add(record)));
  }
  reply.set_rollback_version(status->manifest.rollback_target());
  if (status->shadow != nullptr) *reply.mutable_shadow() = DescribeShadow(status->shadow->Report());
  return absl::OkStatus();
}

class AdminService final : public v1::Admin::CallbackService {
 public:
  AdminService(Registry& registry, Repository& repository, const Access& access,
               const AdminOptions& options)
      : registry_(registry), repository_(repository), access_(access), options_(options) {}

  Unary* ListModels(Context* context, const v1::ListModelsRequest* /*request*/,
                    v1::ListModelsResponse* reply) override {
    return Run(calls_, {context, role::kOperate}, [=, this](const Caller& caller) {
      for (const std::shared_ptr<Model>& model : registry_.Models()) {
        if (caller.May(role::kOperate, model->name()))
          *reply->add_models() = DescribeModel(*model, *model->status());
      }
      return absl::OkStatus();
    });
  }

  Unary* ListVersions(Context* context, const v1::ListVersionsRequest* request,
                      v1::ListVersionsResponse* reply) override {
    const auto list = [=](Model& model, const Caller&) { return DescribeVersions(model, *reply); };
    return RunOnModel(calls_, {context, role::kOperate, request->model()}, list);
  }

  Unary* LoadModel(Context* context, const v1::LoadModelRequest* request,
                   v1::LoadModelResponse* reply) override {
    const auto load = [=, this](const Caller& caller) -> absl::Status {
      const absl::StatusOr<ModelConfig> config = FromProto(request->config());
      const bool runs_all = caller.May(role::kAdmin, kEveryModel);
      ABSL_RETURN_IF_ERROR(
          Annotate(config.ok() ? CheckSentConfig(*config, runs_all) : config.status(), "config"));
      const auto result = repository_.Load(std::string(request->model()),
                                           request->has_config() ? &*config : nullptr,
                                           OptionsOf(*request, caller, *context));
      return ReportChange(request->model(), result, *reply->mutable_change());
    };
    return Run(calls_, {context, role::kAdmin, request->model()}, load);
  }

  Unary* UnloadModel(Context* context, const v1::UnloadModelRequest* request,
                     v1::UnloadModelResponse* reply) override {
    return RunChange(context, request, reply, [](Model& model, const ChangeOptions& options) {
      return model.Commit(changes::Unload(), options);
    });
  }

  Unary* DeleteModel(Context* context, const v1::DeleteModelRequest* request,
                     v1::DeleteModelResponse* reply) override {
    return Run(calls_, {context, role::kAdmin, request->model()}, [=, this](const Caller& caller) {
      const auto result =
          repository_.Delete(std::string(request->model()), OptionsOf(*request, caller, *context));
      return ReportChange(request->model(), result, *reply->mutable_change());
    });
  }

  Unary* Rollback(Context* context, const v1::RollbackRequest* request,
                  v1::RollbackResponse* reply) override {
    return RunChange(context, request, reply, &Model::Rollback);
  }

  Unary* SetRouting(Context* context, const v1::SetRoutingRequest* request,
                    v1::SetRoutingResponse* reply) override {
    return RunChange(context, request, reply, [=](Model& model, const ChangeOptions& options) {
      return Reroute(model, *request, options);
    });
  }

  Unary* DiffVersions(Context* context, const v1::DiffVersionsRequest* request,
                      v1::DiffVersionsResponse* reply) override {
    const auto compare = [=](Model& model, const Caller&) {
      const auto diff = torchd::DiffVersions(model, request->before(), request->after());
      if (diff.ok()) *reply->mutable_diff() = DescribeDiff(*diff);
      return diff.status();
    };
    return RunOnModel(downloads_, {context, role::kRead, request->model()}, compare);
  }

  Unary* ChooseFiles(Context* context, const v1::ChooseFilesRequest* request,
                     v1::ChooseFilesResponse* reply) override {
    const Need need = request->whole_model() ? Need{context, role::kAdmin, kEveryModel}
                                             : Need{context, role::kPush, request->model()};
    return Run(uploads_, need,
               [=](const Caller&) { return torchd::ChooseFiles(*request, *reply); });
  }

  Unary* ListChunks(Context* context, const v1::ListChunksRequest* request,
                    v1::ListChunksResponse* reply) override {
    const auto list = [=, this](Model& model, const Caller& caller) {
      if (!caller.May(role::kRead, request->model())) return absl::OkStatus();
      for (const auto& file : chunks_.FilesOf(model, request->with_modules())) {
        reply->set_bits(file->bits);
        v1::ListChunksResponse::File& listed = *reply->add_files();
        listed.set_sha256(file->id);
        listed.set_chunks(file->keys);
      }
      return absl::OkStatus();
    };
    return RunOnModel(uploads_, {context, role::kPush, request->model()}, list);
  }

  grpc::ServerReadReactor<v1::UploadModelRequest>* UploadModel(
      Context* context, v1::UploadModelResponse* reply) override {
    auto* stream = new BlockingReader<v1::UploadModelRequest>(*context);
    // The module's code could reach every other model.
    return Run(uploads_, stream, {context, role::kAdmin, kEveryModel},
               [=, this](const Caller& caller) {
                 if (options_.allow_module_upload)
                   return ReceiveModel(registry_, repository_, caller, options_.max_upload_bytes,
                                       *stream, *reply->mutable_change());
                 return absl::PermissionDeniedError(
                     "uploading a module runs its code, so it is off unless torchd is started with "
                     "--allow-module-upload");
               });
  }

  grpc::ServerWriteReactor<v1::WatchEventsResponse>* WatchEvents(
      Context* context, const v1::WatchEventsRequest* request) override {
    return RunSender(watchers_, {context, role::kOperate, request->model()}, request, SendEvents);
  }

  grpc::ServerReadReactor<v1::UploadStateDictRequest>* UploadStateDict(
      Context* context, v1::UploadStateDictResponse* reply) override {
    auto* stream = new BlockingReader<v1::UploadStateDictRequest>(*context);
    return Run(
        uploads_, stream, {context, role::kPush}, [=, this](const Caller& caller) -> absl::Status {
          v1::Change& change = *reply->mutable_change();
          ABSL_RETURN_IF_ERROR(
              ReceiveStateDict(registry_, caller, options_.max_upload_bytes, *stream, change));
          // After a small push, indexing would cost more than the push did.
          if (auto model = registry_.Find(change.model());
              model.ok() && IsWorthIndexing(**model, change))
            indexers_.TryStart([this, model = *std::move(model)] { chunks_.Refresh(*model); });
          return absl::OkStatus();
        });
  }

  grpc::ServerWriteReactor<v1::DownloadStateDictResponse>* DownloadStateDict(
      Context* context, const v1::DownloadStateDictRequest* request) override {
    return RunSender(downloads_, {context, role::kRead, request->model()}, request, SendStateDict);
  }

  Unary* InspectModule(Context* context, const v1::InspectModuleRequest* request,
                       v1::InspectModuleResponse* reply) override {
    const auto inspect = [=](Model& model, const Caller&) {
      const auto report = torchd::InspectModule(model, request->version());
      if (report.ok()) *reply = DescribeModule(model, *report);
      return report.status();
    };
    return RunOnModel(calls_, {context, role::kRead, request->model()}, inspect);
  }

  grpc::ServerWriteReactor<v1::ExportModuleResponse>* ExportModule(
      Context* context, const v1::ExportModuleRequest* request) override {
    return RunSender(downloads_, {context, role::kRead, request->model()}, request, SendModule);
  }

  Unary* GetMemory(Context* context, const v1::GetMemoryRequest* /*request*/,
                   v1::GetMemoryResponse* reply) override {
    return Run(calls_, {context, role::kOperate, kEveryModel}, [=, this](const Caller&) {
      *reply = MeasureMemory(registry_);
      return absl::OkStatus();
    });
  }

  Unary* GetFleet(Context* context, const v1::GetFleetRequest* request,
                  v1::GetFleetResponse* reply) override {
    const Need need = request->model().empty() ? Need{context, role::kOperate}
                                               : Need{context, role::kOperate, request->model()};
    return Run(watchers_, need, [=, this](const Caller& caller) -> absl::Status {
      const auto abandoned = [context] { return context->IsCancelled(); };
      ABSL_ASSIGN_OR_RETURN(*reply, options_.fleet->Report(*request, abandoned));
      for (v1::Replica& member : *reply->mutable_replicas()) {
        google::protobuf::erase_if(*member.mutable_models(), [&](const auto& model) {
          return !caller.May(role::kOperate, model.name());
        });
      }
      return absl::OkStatus();
    });
  }

 private:
  static constexpr std::string_view kEveryModel{};

  struct Need {
    Context* context;
    Roles roles;
    std::optional<std::string_view> model;  // without one, the handler checks those that it meets
  };

  template <typename Reactor, typename Handler>
  Reactor* Run(BackgroundPool& pool, Reactor* reactor, const Need& need, Handler handler) {
    Caller caller = CallerOf(access_, *need.context);
    const absl::Status allowed =
        need.model ? caller.Check(need.roles, *need.model) : caller.CheckForSomeModel(need.roles);
    if (allowed.ok())
      return RunBlocking(pool, reactor, std::bind_front(std::move(handler), std::move(caller)));
    reactor->Finish(ToGrpc(allowed));
    return reactor;
  }

  template <typename Handler>
  Unary* Run(BackgroundPool& pool, const Need& need, Handler handler) {
    return Run(pool, need.context->DefaultReactor(), need, std::move(handler));
  }

  // REQUIRES: `need` names a model.
  template <typename Handler>
  Unary* RunOnModel(BackgroundPool& pool, const Need& need, Handler handler) {
    return Run(pool, need, [=, this](const Caller& caller) -> absl::Status {
      ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, registry_.Find(*need.model));
      return handler(*model, caller);
    });
  }

  template <typename Request, typename Reply>
  grpc::ServerWriteReactor<Reply>* RunSender(BackgroundPool& pool, const Need& need,
                                             const Request* request,
                                             absl::Status (*send)(Registry&, const Request&,
                                                                  BlockingWriter<Reply>&)) {
    auto* stream = new BlockingWriter<Reply>(*need.context);
    return Run(pool, stream, need,
               [=, this](const Caller&) { return send(registry_, *request, *stream); });
  }

  template <typename Request, typename Reply, typename Action>
  Unary* RunChange(Context* context, const Request* request, Reply* reply, Action action) {
    const auto change = [=, this](const Caller& caller) -> absl::Status {
      ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model,
                            registry_.FindToChange(request->model()));
      const auto result = std::invoke(action, *model, OptionsOf(*request, caller, *context));
      return ReportChange(model->name(), result, *reply->mutable_change());
    };
    return Run(calls_, {context, role::kAdmin, request->model()}, change);
  }

  Registry& registry_;
  Repository& repository_;
  const Access& access_;
  const AdminOptions options_;
  ChunkIndex chunks_{options_.versions_to_reuse};
  BackgroundPool indexers_{"torchd-index", 2};
  // Apart, so that stalled transfers cannot keep a rollback out, nor slow readers a push.
  BackgroundPool calls_{"torchd-admin", 32};
  BackgroundPool uploads_{"torchd-transfer", 16};
  BackgroundPool downloads_{"torchd-download", 16};
  BackgroundPool watchers_{"torchd-events", 64};
};

}  // namespace

std::unique_ptr<grpc::Service> MakeAdminService(Registry& registry, Repository& repository,
                                                const Access& access, const AdminOptions& options) {
  return std::make_unique<AdminService>(registry, repository, access, options);
}

}  // namespace torchd
