#include "server/grpc/transfers.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

#include "core/format/sha256.h"
#include "core/format/text.h"
#include "server/grpc/describe.h"

namespace torchd {
namespace {

using Part = v1::UploadStateDictRequest;

absl::Status OutOfOrder() {
  return absl::InvalidArgumentError(
      "an upload is `start`, then `file`, then `data`, then `sha256`; only `data` may repeat");
}

absl::Status CheckSize(uint64_t size, uint64_t max_bytes) {
  if (size <= max_bytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat("the checkpoint is larger than the limit of ",
                                                   HumanBytes(max_bytes),
                                                   "; torchd's --max-upload-size raises it"));
}

// Reads the rest of the stream, after `start`.
absl::StatusOr<std::unique_ptr<StagedBlob>> ReceiveFile(Store& store, uint64_t max_bytes,
                                                        BlockingReader<Part>& stream) {
  Part part;
  bool more = stream.Read(part);
  v1::FileInfo declared;
  if (more && part.has_file()) {
    declared = part.file();
    if (declared.size() < 0) return absl::InvalidArgumentError("the file's size is negative");
    ABSL_RETURN_IF_ERROR(CheckSize(declared.size(), max_bytes));
    more = stream.Read(part);
  }
  const std::string_view name = declared.name();
  ABSL_ASSIGN_OR_RETURN(
      std::unique_ptr<StagedBlob> blob,
      store.Stage(name.empty() ? "model.safetensors" : Printable(name.substr(0, 255))));
  for (uint64_t size = 0; more && part.has_data(); more = stream.Read(part)) {
    ABSL_RETURN_IF_ERROR(CheckSize(size += part.data().size(), max_bytes));
    ABSL_RETURN_IF_ERROR(blob->Append(part.data()));
  }
  if (more && part.has_sha256()) {
    declared.set_sha256(part.sha256());
    more = stream.Read(part);
  }
  if (more) return OutOfOrder();
  if (stream.context().IsCancelled()) return absl::CancelledError("the upload was cancelled");

  const StoredFile& file = blob->Finish();
  if (declared.size() != 0 && std::cmp_not_equal(declared.size(), file.size)) {
    return absl::InvalidArgumentError(
        absl::StrCat("the upload has ", file.size, " bytes; expected ", declared.size()));
  }
  if (!declared.sha256().empty() && !absl::EqualsIgnoreCase(declared.sha256(), file.sha256)) {
    return absl::DataLossError(absl::StrCat("the upload's SHA-256 is ", file.sha256, "; expected ",
                                            Quote(declared.sha256())));
  }
  return blob;
}

template <typename Response>
absl::Status SendFile(const Model& model, const VersionFile& file,
                      BlockingWriter<Response>& stream) {
  Response part;
  *part.mutable_version() = DescribeVersion(file.record, *model.status());
  ABSL_RETURN_IF_ERROR(stream.Write(part));
  part.mutable_file()->set_name(file.name);
  part.mutable_file()->set_size(static_cast<int64_t>(file.bytes->size()));
  ABSL_RETURN_IF_ERROR(stream.Write(part));
  Sha256 hash;
  ABSL_RETURN_IF_ERROR(ForEachChunk(*file.bytes, [&](std::string_view chunk) {
    hash.Update(chunk);
    part.set_data(chunk);
    return stream.Write(part);
  }));
  part.set_sha256(hash.Finish());
  if (!file.sha256.empty() && part.sha256() != file.sha256) {
    return absl::DataLossError(
        absl::StrCat("the stored copy of ", Quote(file.name), " is damaged"));
  }
  return stream.Write(part);
}

}  // namespace

absl::Status ReportChange(std::string_view model, const absl::StatusOr<ChangeResult>& result,
                          v1::Change& change) {
  ABSL_RETURN_IF_ERROR(result.status());
  change.set_model(model);
  change.set_version(result->version);
  change.set_previous_version(result->previous);
  change.set_staged(result->staged);
  change.set_replayed(result->replayed);
  change.mutable_notes()->Assign(result->notes.begin(), result->notes.end());
  return absl::OkStatus();
}

absl::Status ReceiveStateDict(Registry& registry, uint64_t max_bytes, BlockingReader<Part>& stream,
                              v1::UploadStateDictResponse& reply) {
  Part first;
  if (!stream.Read(first) || !first.has_start()) return OutOfOrder();
  const Part::Start& start = first.start();
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, registry.Find(start.model()));
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<StagedBlob> blob,
                        ReceiveFile(registry.store(), max_bytes, stream));
  return ReportChange(
      model->name(),
      model->Push(std::move(blob), start.automatic(), OptionsOf(start, stream.context())),
      *reply.mutable_change());
}

absl::Status SendStateDict(Registry& registry, const v1::DownloadStateDictRequest& request,
                           BlockingWriter<v1::DownloadStateDictResponse>& stream) {
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, registry.Find(request.model()));
  ABSL_ASSIGN_OR_RETURN(const VersionFile file, model->OpenStateDict(request.version()));
  return SendFile(*model, file, stream);
}

absl::Status SendModule(Registry& registry, const v1::ExportModuleRequest& request,
                        BlockingWriter<v1::ExportModuleResponse>& stream) {
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, registry.Find(request.model()));
  ABSL_ASSIGN_OR_RETURN(const VersionFile file, model->ExportModule(request.version()));
  return SendFile(*model, file, stream);
}

}  // namespace torchd
