#include "client/cpp/client.h"

#include <system_error>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/security/credentials.h"

#include "client/cpp/output_file.h"
#include "core/format/byte_source.h"
#include "core/format/sha256.h"
#include "core/format/text.h"
#include "torchd/v1/admin.grpc.pb.h"
#include "torchd/v1/inference.grpc.pb.h"

namespace torchd::client {
namespace {

namespace fs = std::filesystem;

template <typename Request>
Request RequestFor(const std::string& model, const ChangeOptions& options) {
  Request request;
  request.set_model(model);
  request.set_request_id(options.request_id);
  if (options.if_current) request.set_if_current(*options.if_current);
  return request;
}

template <typename Response>
absl::StatusOr<v1::Change> ChangeIn(const absl::StatusOr<Response>& response) {
  if (!response.ok()) return response.status();
  return response->change();
}

template <typename Request>
Request RequestFor(const std::string& model, int64_t version) {
  Request request;
  request.set_model(model);
  request.set_version(version);
  return request;
}

// `path`, or the file called `name` in it if it is a folder.
fs::path FileAt(const fs::path& path, const char* name) {
  std::error_code error;
  return fs::is_directory(path, error) || !path.has_filename() ? path / name : path;
}

// Returns CANCELLED if the server has ended the call; its status says why.
absl::Status Upload(const ByteSource& file, const Progress& progress,
                    grpc::ClientWriter<v1::UploadStateDictRequest>& stream) {
  v1::UploadStateDictRequest part;
  Sha256 hash;
  uint64_t sent = 0;
  ABSL_RETURN_IF_ERROR(ForEachChunk(file, [&](std::string_view chunk) {
    hash.Update(chunk);
    part.set_data(chunk);
    if (!stream.Write(part)) return absl::CancelledError();
    if (progress) progress(sent += chunk.size(), file.size());
    return absl::OkStatus();
  }));
  part.set_sha256(hash.Finish());
  return stream.Write(part) && stream.WritesDone() ? absl::OkStatus() : absl::CancelledError();
}

// Gives the digest of what it wrote.
template <typename Part>
absl::StatusOr<std::string> Download(grpc::ClientReader<Part>& stream, const fs::path& path,
                                     const Progress& progress, std::unique_ptr<OutputFile>& file,
                                     Pulled& pulled) {
  Sha256 hash;
  uint64_t received = 0;
  for (Part part; stream.Read(&part);) {
    if (part.has_version()) pulled.version = part.version();
    if (part.has_sha256()) pulled.file.set_sha256(part.sha256());
    if (part.has_file()) {
      pulled.file = part.file();
      ABSL_ASSIGN_OR_RETURN(file, OutputFile::Create(path));
    }
    if (!part.has_data() || file == nullptr) continue;
    hash.Update(part.data());
    ABSL_RETURN_IF_ERROR(file->Append(part.data()));
    if (progress) progress(received += part.data().size(), pulled.file.size());
  }
  return hash.Finish();
}

}  // namespace

struct Client::Connection {
  std::string address;
  std::shared_ptr<grpc::Channel> channel;
  std::unique_ptr<v1::Inference::Stub> inference = v1::Inference::NewStub(channel);
  std::unique_ptr<v1::Admin::Stub> admin = v1::Admin::NewStub(channel);
};

class Client::Call {
 public:
  explicit Call(const Client& client) : connection_(*client.connection_) {
    if (client.timeout_ != absl::InfiniteDuration())
      context_.set_deadline(absl::ToChronoTime(absl::Now() + client.timeout_));
  }

  grpc::ClientContext* context() { return &context_; }

  absl::Status Convert(const grpc::Status& grpc_status) const {
    const absl::Status status(static_cast<absl::StatusCode>(grpc_status.error_code()),
                              grpc_status.error_message());
    const bool unreachable =
        absl::IsUnavailable(status) && connection_.channel->GetState(false) != GRPC_CHANNEL_READY;
    return unreachable ? Annotate(status, absl::StrCat("cannot reach torchd at ",
                                                       Printable(connection_.address)))
                       : status;
  }

  template <typename Stub, typename Request, typename Response>
  absl::StatusOr<Response> Unary(const std::unique_ptr<Stub>& stub,
                                 grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                              Response*),
                                 const Request& request) {
    Response response;
    ABSL_RETURN_IF_ERROR(Convert(((*stub).*method)(&context_, request, &response)));
    return response;
  }

  template <typename Part>
  absl::StatusOr<Pulled> Save(grpc::ClientReader<Part>& stream, const fs::path& path,
                              const Progress& progress) {
    Pulled pulled;
    std::unique_ptr<OutputFile> file;
    const absl::StatusOr<std::string> digest = Download(stream, path, progress, file, pulled);
    if (!digest.ok()) context_.TryCancel();
    const absl::Status finished = Convert(stream.Finish());
    ABSL_RETURN_IF_ERROR(digest.ok() ? finished : digest.status());
    if (file == nullptr || *digest != pulled.file.sha256()) {
      return absl::DataLossError("the download's SHA-256 is not the server's; try again");
    }
    ABSL_RETURN_IF_ERROR(file->Commit());
    pulled.file.set_name(Printable(path.native()));
    return pulled;
  }

 private:
  const Connection& connection_;
  grpc::ClientContext context_;
};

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
    failure_.Update(absl::UnavailableError("the server closed the stream"));
    return failure_;
  }

 private:
  const Client client_;
  Call call_;
  const std::unique_ptr<grpc::ClientReaderWriter<v1::PredictRequest, v1::PredictResponse>> stream_;
  absl::Status failure_;
};

Client::Client(const std::string& address) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  // gRPC would send even these through $http_proxy.
  if (address.starts_with("127.") || address.starts_with("localhost:") ||
      address.starts_with("[::1]")) {
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  }
  connection_ = std::make_shared<const Connection>(Connection{
      address, grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments)});
}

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

absl::StatusOr<v1::ListModelsResponse> Client::ListModels() const {
  return Call(*this).Unary(connection_->admin, &v1::Admin::Stub::ListModels,
                           v1::ListModelsRequest());
}

absl::StatusOr<v1::ListVersionsResponse> Client::ListVersions(const std::string& model) const {
  v1::ListVersionsRequest request;
  request.set_model(model);
  return Call(*this).Unary(connection_->admin, &v1::Admin::Stub::ListVersions, request);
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

absl::StatusOr<v1::Change> Client::Activate(const std::string& model, int64_t version,
                                            const ChangeOptions& options) const {
  auto request = RequestFor<v1::SetRoutingRequest>(model, options);
  request.set_activate(version);
  return ChangeIn(Call(*this).Unary(connection_->admin, &v1::Admin::Stub::SetRouting, request));
}

absl::StatusOr<v1::Change> Client::Rollback(const std::string& model,
                                            const ChangeOptions& options) const {
  const auto request = RequestFor<v1::RollbackRequest>(model, options);
  return ChangeIn(Call(*this).Unary(connection_->admin, &v1::Admin::Stub::Rollback, request));
}

absl::StatusOr<v1::Change> Client::Resume(const std::string& model,
                                          const ChangeOptions& options) const {
  auto request = RequestFor<v1::SetRoutingRequest>(model, options);
  request.set_resume(true);
  return ChangeIn(Call(*this).Unary(connection_->admin, &v1::Admin::Stub::SetRouting, request));
}

absl::StatusOr<v1::Change> Client::Push(const std::string& model, const fs::path& path,
                                        const PushOptions& options) const {
  const fs::path file_path = FileAt(path, "model.safetensors");
  if (std::error_code error;
      !fs::exists(file_path, error) && fs::exists(file_path.native() + ".index.json", error)) {
    return absl::InvalidArgumentError(absl::StrCat(
        Quote(path.native()), " holds a sharded checkpoint; save it as one model.safetensors"));
  }
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<ByteSource> file, OpenFile(file_path));
  v1::UploadStateDictRequest start;
  *start.mutable_start() = RequestFor<v1::UploadStateDictRequest::Start>(model, options.change);
  start.mutable_start()->set_automatic(options.automatic);
  v1::UploadStateDictRequest header;
  header.mutable_file()->set_name(Printable(file_path.filename().native()));
  header.mutable_file()->set_size(static_cast<int64_t>(file->size()));

  Call call(*this);
  v1::UploadStateDictResponse response;
  const auto stream = connection_->admin->UploadStateDict(call.context(), &response);
  const absl::Status sent = stream->Write(start) && stream->Write(header)
                                ? Upload(*file, options.progress, *stream)
                                : absl::CancelledError();
  const bool failed_here = !sent.ok() && !absl::IsCancelled(sent);
  if (failed_here) call.context()->TryCancel();
  const absl::Status finished = call.Convert(stream->Finish());
  ABSL_RETURN_IF_ERROR(failed_here ? sent : finished);
  return response.change();
}

absl::StatusOr<Pulled> Client::Pull(const std::string& model, const fs::path& path,
                                    const PullOptions& options) const {
  const auto request = RequestFor<v1::DownloadStateDictRequest>(model, options.version);
  Call call(*this);
  return call.Save(*connection_->admin->DownloadStateDict(call.context(), request),
                   FileAt(path, "model.safetensors"), options.progress);
}

absl::StatusOr<v1::InspectModuleResponse> Client::Inspect(const std::string& model,
                                                          int64_t version) const {
  return Call(*this).Unary(connection_->admin, &v1::Admin::Stub::InspectModule,
                           RequestFor<v1::InspectModuleRequest>(model, version));
}

absl::StatusOr<Pulled> Client::Export(const std::string& model, const fs::path& path,
                                      const PullOptions& options) const {
  const auto request = RequestFor<v1::ExportModuleRequest>(model, options.version);
  Call call(*this);
  return call.Save(*connection_->admin->ExportModule(call.context(), request),
                   FileAt(path, "model.pt"), options.progress);
}

}  // namespace torchd::client
