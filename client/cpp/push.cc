// The client's uploads.
#include <utility>

#include "client/cpp/call.h"
#include "client/cpp/delta.h"
#include "client/cpp/offer.h"
#include "core/format/model_layout.h"

namespace torchd::client {
namespace {

using Start = v1::UploadStateDictRequest::Start;

constexpr uint64_t kSmallestDelta = uint64_t{128} << 10U;
// A partial push is mostly new, and the daemon may read the whole model to list its chunks.
constexpr uint64_t kSmallestPartialDelta = uint64_t{64} << 20U;
constexpr int kMaxRetries = 2;
constexpr absl::Duration kRetryDelay = absl::Seconds(2);

Start StartOf(const std::string& model, const PushOptions& options) {
  auto start = RequestFor<Start>(model, WithRequestId(options.change));
  start.set_automatic(options.automatic);
  start.set_dry_run(options.dry_run);
  start.set_stage(options.stage);
  start.mutable_labels()->Assign(options.labels.begin(), options.labels.end());
  start.set_partial(options.partial);
  start.set_base_version(options.base_version);
  start.set_key(options.key);
  start.mutable_ignore()->Assign(options.ignore.begin(), options.ignore.end());
  start.set_allow_narrowing(options.allow_narrowing);
  start.set_allow_non_finite(options.allow_non_finite);
  return start;
}

}  // namespace

class Client::Upload {
 public:
  Upload(const Client& client, const std::string& model, const PushOptions& options)
      : client_(client), start_(StartOf(model, options)), options_(options) {}

  template <typename Part, typename Response>
  using Method = std::unique_ptr<grpc::ClientWriter<Part>> (v1::Admin::Stub::*)(
      grpc::ClientContext*, Response*);

  template <typename Part, typename Response>
  absl::StatusOr<v1::Change> Run(Method<Part, Response> method, const std::filesystem::path& path) {
    v1::ChooseFilesRequest request;
    request.set_model(start_.model());
    request.set_whole_model(std::is_same_v<Part, v1::UploadModelRequest>);
    const auto ask = [this](const v1::ChooseFilesRequest& next) {
      return Call(client_).Unary(client_.connection_->admin, &v1::Admin::Stub::ChooseFiles, next);
    };
    ABSL_ASSIGN_OR_RETURN(Chosen chosen, OfferFiles(path, options_.allow_sparse, request, ask));
    files_ = std::move(chosen.files);
    for (const NamedBytes& file : files_) total_ += file.bytes->size();
    *start_.mutable_folder_files() = chosen.reply.folder_files();

    // An adapter has nothing in common with the checkpoints that the daemon lists.
    const bool is_adapter = !files_.empty() && IsAdapterFile(files_[0].name);
    bool whole = options_.whole || is_adapter ||
                 total_ < (options_.partial ? kSmallestPartialDelta : kSmallestDelta);
    for (int retries = 0;;) {
      const Delta delta(whole ? v1::ListChunksResponse() : ListChunks(request.whole_model()));
      absl::StatusOr<v1::Change> change = Attempt(method, delta);
      // A stored file has been removed since it was listed, or is damaged.
      if (std::exchange(used_ranges_, false) &&
          (absl::IsNotFound(change.status()) || absl::IsDataLoss(change.status()))) {
        whole = true;
        continue;
      }
      if (!absl::IsUnavailable(change.status()) || !has_connected_ || retries == kMaxRetries) {
        if (change.ok() && retries > 0) change->set_replayed(false);
        if (change.ok()) change->mutable_notes()->MergeFrom(chosen.reply.notes());
        return change;
      }
      ++retries;
      absl::SleepFor(kRetryDelay);
    }
  }

 private:
  // Empty if the call fails. The upload then reports the cause.
  v1::ListChunksResponse ListChunks(bool with_modules) const {
    v1::ListChunksRequest request;
    request.set_model(start_.model());
    request.set_with_modules(with_modules);
    return Call(client_)
        .Unary(client_.connection_->admin, &v1::Admin::Stub::ListChunks, request)
        .value_or(v1::ListChunksResponse());
  }

  template <typename Part, typename Response>
  absl::StatusOr<v1::Change> Attempt(Method<Part, Response> method, const Delta& delta) {
    Call call(client_);
    Response response;
    const auto stream = (*client_.connection_->admin.*method)(call.context(), &response);
    const absl::Status sent = Send(*stream, delta);
    const bool failed_here = !sent.ok() && !absl::IsCancelled(sent);
    if (failed_here) call.context()->TryCancel();
    const absl::Status finished = call.Convert(stream->Finish());
    ABSL_RETURN_IF_ERROR(failed_here ? sent : finished);
    return response.change();
  }

  // Returns CANCELLED if the server has ended the call; its status says why.
  template <typename Part>
  absl::Status Send(grpc::ClientWriter<Part>& stream, const Delta& delta) {
    Part part;
    uint64_t done = 0;
    const auto write = [&](uint64_t bytes) {
      if (!stream.Write(part)) return absl::CancelledError();
      if (options_.progress && bytes > 0) options_.progress(done += bytes, total_);
      return absl::OkStatus();
    };
    const auto send_data = [&](std::string data) {
      part.set_data(absl::Cord(std::move(data)));  // which gRPC sends without a copy
      return write(part.data().size());
    };
    const auto send_range = [&](const v1::StoredRange& range) {
      used_ranges_ = true;
      *part.mutable_range() = range;
      return write(range.size());
    };
    *part.mutable_start() = start_;
    ABSL_RETURN_IF_ERROR(write(0));
    has_connected_ = true;
    for (const NamedBytes& file : files_) {
      part.mutable_file()->set_name(Printable(file.name));
      part.mutable_file()->set_size(static_cast<int64_t>(file.bytes->size()));
      ABSL_RETURN_IF_ERROR(write(0));
      ABSL_ASSIGN_OR_RETURN(const std::string digest,
                            delta.Encode(*file.bytes, {send_data, send_range}));
      part.set_sha256(digest);
      ABSL_RETURN_IF_ERROR(write(0));
    }
    return stream.WritesDone() ? absl::OkStatus() : absl::CancelledError();
  }

  const Client& client_;
  Start start_;
  std::vector<NamedBytes> files_;
  const PushOptions& options_;
  uint64_t total_ = 0;
  bool has_connected_ = false;
  bool used_ranges_ = false;
};

absl::StatusOr<v1::Change> Client::Push(const std::string& model, const std::filesystem::path& path,
                                        const PushOptions& options) const {
  return Upload(*this, model, options).Run(&v1::Admin::Stub::UploadStateDict, path);
}

absl::StatusOr<v1::Change> Client::Create(const std::string& model,
                                          const std::filesystem::path& path,
                                          const PushOptions& options) const {
  return Upload(*this, model, options).Run(&v1::Admin::Stub::UploadModel, path);
}

}  // namespace torchd::client
