#include "client/cpp/client.h"

#include <algorithm>
#include <utility>

#include "google/protobuf/util/time_util.h"

#include "client/cpp/call.h"
#include "core/base/status.h"

namespace torchd::client {
namespace {

constexpr absl::Duration kLongestWait = absl::Hours(24 * 365);

template <typename Response>
absl::StatusOr<v1::Change> ChangeIn(const absl::StatusOr<Response>& response) {
  if (!response.ok()) return response.status();
  return response->change();
}

v1::Share ShareOf(int64_t version, double percent) {
  v1::Share share;
  share.set_version(version);
  share.set_percent(percent);
  return share;
}

}  // namespace

class Client::Stream final : public PredictStream {
 public:
  explicit Stream(Client client)
      : client_(std::move(client)),
        call_(client_),
        stream_(client_.connection_->inference->PredictStream(call_.context())) {}
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  ~Stream() override {
    if (!failure_.ok()) return;
    stream_->WritesDone();
    (void)stream_->Finish();
  }

  absl::StatusOr<v1::PredictResponse> Predict(const v1::PredictRequest& request) override {
    ABSL_RETURN_IF_ERROR(failure_);
    v1::PredictResponse response;
    if (stream_->Write(request) && stream_->Read(&response)) return response;
    failure_ = call_.Convert(stream_->Finish());
    failure_.Update(Unavailable("the server closed the stream"));
    return failure_;
  }

 private:
  const Client client_;
  Call call_;
  const std::unique_ptr<grpc::ClientReaderWriter<v1::PredictRequest, v1::PredictResponse>> stream_;
  absl::Status failure_;
};

Client Client::WithTimeout(absl::Duration timeout) const {
  Client copy = *this;
  copy.timeout_ = timeout;
  return copy;
}

absl::StatusOr<v1::PredictResponse> Client::Predict(const v1::PredictRequest& request) const {
  return Call(*this).Unary(connection_->inference, &v1::Inference::Stub::Predict, request);
}

std::unique_ptr<PredictStream> Client::OpenStream() const {
  return std::make_unique<Stream>(*this);
}

absl::StatusOr<v1::GetModelResponse> Client::GetModel(const std::string& model,
                                                      int64_t version) const {
  return Call(*this).Unary(connection_->inference, &v1::Inference::Stub::GetModel,
                           RequestFor<v1::GetModelRequest>(model, version));
}

absl::StatusOr<v1::GetModelResponse> Client::GetModel(const std::string& model,
                                                      const std::string& label) const {
  auto request = RequestFor<v1::GetModelRequest>(model, 0);
  request.set_label(label);
  return Call(*this).Unary(connection_->inference, &v1::Inference::Stub::GetModel, request);
}

absl::StatusOr<v1::ListModelsResponse> Client::ListModels() const {
  return Call(*this).Unary(connection_->admin, &v1::Admin::Stub::ListModels,
                           v1::ListModelsRequest());
}

absl::StatusOr<v1::GetMemoryResponse> Client::GetMemory() const {
  return Call(*this).Unary(connection_->admin, &v1::Admin::Stub::GetMemory, v1::GetMemoryRequest());
}

absl::StatusOr<v1::GetFleetResponse> Client::GetFleet() const {
  return Call(*this).Unary(connection_->admin, &v1::Admin::Stub::GetFleet, v1::GetFleetRequest());
}

absl::StatusOr<v1::GetFleetResponse> Client::AwaitFleet(const v1::Change& change,
                                                        absl::Duration wait) const {
  if (change.dry_run()) return InvalidArgument("a dry run leaves nothing to wait for");
  v1::GetFleetRequest request;
  request.set_model(change.model());
  request.set_generation(change.generation());
  wait = std::clamp(wait, absl::ZeroDuration(), kLongestWait);
  *request.mutable_wait() =
      google::protobuf::util::TimeUtil::MillisecondsToDuration(absl::ToInt64Milliseconds(wait));
  const Client patient = WithTimeout(timeout_ + wait);
  return Call(patient).Unary(connection_->admin, &v1::Admin::Stub::GetFleet, request);
}

absl::StatusOr<v1::ListVersionsResponse> Client::ListVersions(const std::string& model) const {
  v1::ListVersionsRequest request;
  request.set_model(model);
  return Call(*this).Unary(connection_->admin, &v1::Admin::Stub::ListVersions, request);
}

absl::StatusOr<v1::VersionDiff> Client::Diff(const std::string& model, int64_t before,
                                             int64_t after) const {
  v1::DiffVersionsRequest request;
  request.set_model(model);
  request.set_before(before);
  request.set_after(after);
  ABSL_ASSIGN_OR_RETURN(
      const v1::DiffVersionsResponse response,
      Call(*this).Unary(connection_->admin, &v1::Admin::Stub::DiffVersions, request));
  return response.diff();
}

absl::Status Client::Watch(const WatchOptions& options,
                           const std::function<bool(const v1::Event&)>& on_event) const {
  v1::WatchEventsRequest request;
  request.set_model(options.model);
  request.set_history(options.history);
  request.set_history_only(options.history_only);
  Call call(*this);
  const auto stream = connection_->admin->WatchEvents(call.context(), request);
  bool wants_more = true;
  for (v1::WatchEventsResponse response; stream->Read(&response);) {
    wants_more = wants_more && on_event(response.event());
    if (!wants_more) call.context()->TryCancel();
  }
  const absl::Status finished = call.Convert(stream->Finish());
  return wants_more ? finished : absl::OkStatus();
}

absl::StatusOr<v1::Change> Client::Load(const std::string& model, const ChangeOptions& options,
                                        const std::optional<v1::ModelConfig>& config) const {
  auto request = RequestFor<v1::LoadModelRequest>(model, options);
  if (config) *request.mutable_config() = *config;
  return ChangeIn(Call(*this).Unary(connection_->admin, &v1::Admin::Stub::LoadModel, request));
}

absl::StatusOr<v1::Change> Client::Unload(const std::string& model,
                                          const ChangeOptions& options) const {
  const auto request = RequestFor<v1::UnloadModelRequest>(model, options);
  return ChangeIn(Call(*this).Unary(connection_->admin, &v1::Admin::Stub::UnloadModel, request));
}

absl::StatusOr<v1::Change> Client::Delete(const std::string& model,
                                          const ChangeOptions& options) const {
  const auto request = RequestFor<v1::DeleteModelRequest>(model, options);
  return ChangeIn(Call(*this).Unary(connection_->admin, &v1::Admin::Stub::DeleteModel, request));
}

absl::StatusOr<v1::Change> Client::Activate(const std::string& model, int64_t version,
                                            const ChangeOptions& options) const {
  auto request = RequestFor<v1::SetRoutingRequest>(model, options);
  request.set_activate(version);
  return ChangeIn(Call(*this).Unary(connection_->admin, &v1::Admin::Stub::SetRouting, request));
}

absl::StatusOr<v1::Change> Client::Rollback(const std::string& model,
                                            const ChangeOptions& options) const {
  const auto request = RequestFor<v1::RollbackRequest>(model, WithRequestId(options));
  return ChangeIn(Call(*this).Unary(connection_->admin, &v1::Admin::Stub::Rollback, request));
}

absl::StatusOr<v1::Change> Client::Resume(const std::string& model,
                                          const ChangeOptions& options) const {
  auto request = RequestFor<v1::SetRoutingRequest>(model, options);
  request.set_resume(true);
  return ChangeIn(Call(*this).Unary(connection_->admin, &v1::Admin::Stub::SetRouting, request));
}

absl::StatusOr<v1::Change> Client::Label(const std::string& model, const std::string& label,
                                         int64_t version, const ChangeOptions& options) const {
  auto request = RequestFor<v1::SetRoutingRequest>(model, options);
  request.mutable_label()->set_name(label);
  request.mutable_label()->set_version(version);
  return ChangeIn(Call(*this).Unary(connection_->admin, &v1::Admin::Stub::SetRouting, request));
}

absl::StatusOr<v1::Change> Client::Canary(const std::string& model, int64_t version, double percent,
                                          const ChangeOptions& options) const {
  auto request = RequestFor<v1::SetRoutingRequest>(model, options);
  *request.mutable_canary() = ShareOf(version, percent);
  return ChangeIn(Call(*this).Unary(connection_->admin, &v1::Admin::Stub::SetRouting, request));
}

absl::StatusOr<v1::Change> Client::Shadow(const std::string& model, int64_t version, double percent,
                                          const ChangeOptions& options) const {
  auto request = RequestFor<v1::SetRoutingRequest>(model, options);
  *request.mutable_shadow() = ShareOf(version, percent);
  return ChangeIn(Call(*this).Unary(connection_->admin, &v1::Admin::Stub::SetRouting, request));
}

absl::StatusOr<v1::InspectModuleResponse> Client::Inspect(const std::string& model,
                                                          int64_t version) const {
  return Call(*this).Unary(connection_->admin, &v1::Admin::Stub::InspectModule,
                           RequestFor<v1::InspectModuleRequest>(model, version));
}

}  // namespace torchd::client
