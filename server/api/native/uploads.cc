#include "server/api/native/uploads.h"

#include <algorithm>
#include <filesystem>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/cord.h"
#include "absl/strings/match.h"

#include "core/base/text.h"
#include "core/format/assets.h"
#include "core/format/sha256.h"
#include "core/format/shards.h"
#include "core/models/folder_description.h"
#include "core/transfer/downloads.h"
#include "server/api/native/changes.h"
#include "server/api/native/incoming_file.h"
#include "server/folder/model_files.h"

namespace torchd {
namespace {

using Start = v1::UploadStateDictRequest::Start;

constexpr size_t kMaxFiles = 400;  // each takes two descriptors

absl::Status OutOfOrder() {
  return InvalidArgument(
      "an upload is `start`, and for each file `file`, then `data` or `range` any number of times, "
      "then `sha256`, which a file with a `range` must have");
}

// Stages the files of one upload, from its parts after `start`.
class Receiver {
 public:
  // `head_start` may be null.
  Receiver(Registry& registry, const Caller& caller, std::string model, uint64_t max_bytes,
           HeadStart* head_start)
      : caller_(caller),
        registry_(registry),
        census_(registry.census()),
        model_(std::move(model)),
        max_bytes_(max_bytes),
        head_start_(head_start) {
    ++census_.open_uploads;
  }
  Receiver(const Receiver&) = delete;
  Receiver& operator=(const Receiver&) = delete;
  ~Receiver() {
    --census_.open_uploads;
    census_.NoteFreed();
  }

  template <typename Part>
  absl::StatusOr<std::vector<ModelFile>> ReadAll(BlockingReader<Part>& stream) {
    int64_t held = 0;
    const absl::Cleanup let_go = [&] { census_.upload_bytes -= held; };
    for (Part part; stream.Read(part);) {
      const int64_t before = std::exchange(held, static_cast<int64_t>(part.data().size()));
      census_.upload_bytes += held - before;
      if (head_start_ != nullptr) head_start_->NoteProgress();
      if (part.has_file()) {
        ABSL_RETURN_IF_ERROR(Begin(part.file()));
      } else if (part.has_data()) {
        received_ += part.data().size();
        ABSL_RETURN_IF_ERROR(AppendPieces(part.data()));
      } else if (part.has_range()) {
        ABSL_RETURN_IF_ERROR(Copy(part.range()));
      } else {
        ABSL_RETURN_IF_ERROR(part.has_sha256() ? Append("") : OutOfOrder());
        ABSL_RETURN_IF_ERROR(End(part.sha256()));
      }
    }
    if (stream.context().IsCancelled()) return absl::CancelledError("the upload was cancelled");
    if (head_start_ != nullptr) head_start_->NoteReceived();
    if (files_.empty()) {
      ABSL_RETURN_IF_ERROR(Append(""));
    }
    ABSL_RETURN_IF_ERROR(End(""));
    return std::move(files_);
  }

  absl::Status Report(const Start& start, const absl::StatusOr<ChangeResult>& result,
                      v1::Change& change) const {
    ABSL_RETURN_IF_ERROR(ReportChange(model_, result, change));
    change.set_dry_run(start.dry_run());
    change.set_received_bytes(static_cast<int64_t>(received_));
    change.set_reused_bytes(static_cast<int64_t>(total_ - received_));
    return absl::OkStatus();
  }

 private:
  absl::Status CheckRoomFor(uint64_t size) const {
    if (size <= max_bytes_ - total_) return absl::OkStatus();
    return ResourceExhausted("the checkpoint is larger than the limit of ", HumanBytes(max_bytes_),
                             "; torchd's --max-upload-size raises it");
  }

  absl::Status Begin(const v1::FileInfo& file) {
    if (file_ && declared_.name().empty()) return OutOfOrder();
    ABSL_RETURN_IF_ERROR(End(""));
    if (file.size() < 0) return InvalidArgument("the file's size is negative");
    ABSL_RETURN_IF_ERROR(CheckRoomFor(file.size()));
    if (files_.size() == kMaxFiles)
      return ResourceExhausted("an upload has at most ", kMaxFiles, " files");
    std::string name = file.name().empty() ? "model.safetensors" : Printable(file.name());
    ABSL_RETURN_IF_ERROR(CheckRelativeName(name));
    name = std::filesystem::path(name).lexically_normal();
    if (std::ranges::count(files_, name, &ModelFile::name) > 0)
      return InvalidArgument("the upload has ", Quote(name), " twice");
    declared_ = file;
    ABSL_ASSIGN_OR_RETURN(auto blob, registry_.store().Stage(name));
    const bool is_read_early =
        head_start_ != nullptr && !IsAdapterFile(name) && AssetGroupOf(name).empty();
    file_.emplace(std::move(blob), is_read_early ? head_start_->Begin(name, file.size()) : nullptr);
    return absl::OkStatus();
  }

  absl::Status Append(std::string_view bytes) {
    ABSL_RETURN_IF_ERROR(Admit(bytes.size()));
    return file_->Append(bytes);
  }

  // Counts more bytes for the file that is coming in.
  absl::Status Admit(uint64_t size) {
    if (!file_) {
      ABSL_RETURN_IF_ERROR(files_.empty() ? Begin({}) : OutOfOrder());
    }
    ABSL_RETURN_IF_ERROR(CheckRoomFor(size));
    total_ += size;
    return absl::OkStatus();
  }

  // gRPC's threads, which also serve requests, have left the bytes in the pieces that they came in.
  absl::Status AppendPieces(const absl::Cord& data) {
    for (size_t start = 0; start == 0 || start < data.size(); start += kChunkSize) {
      absl::CopyCordToString(data.Subcord(start, kChunkSize), &joined_);
      ABSL_RETURN_IF_ERROR(Append(joined_));
    }
    return absl::OkStatus();
  }

  absl::Status Copy(const v1::StoredRange& range) {
    // The digest of a short range would give its bytes away.
    ABSL_RETURN_IF_ERROR(caller_.Check(role::kRead, model_));
    SharedBytes& stored = stored_[std::string(range.sha256())];
    if (stored == nullptr) {
      const auto model = registry_.Find(model_);
      if (model.ok() && stored_.size() <= kMaxFiles)
        stored = OpenStoredFile(**model, range.sha256()).value_or(nullptr);
    }
    if (stored == nullptr) {
      return NotFound("no stored file has the SHA-256 ", Quote(range.sha256()),
                      "; send its bytes as `data`");
    }
    if (const absl::Status within = CheckRange(*stored, range.offset(), range.size()); !within.ok())
      return InvalidArgument("a `range` is wrong: ", within.message());
    ABSL_RETURN_IF_ERROR(Admit(range.size()));
    needs_digest_ = true;
    return file_->AppendStored(Slice(stored, range.offset(), range.size()));
  }

  absl::Status End(std::string_view sha256) {
    if (!file_) return absl::OkStatus();
    if (sha256.empty()) sha256 = declared_.sha256();
    if (std::exchange(needs_digest_, false) && sha256.empty()) return OutOfOrder();
    ABSL_ASSIGN_OR_RETURN(files_.emplace_back(), file_->Finish());
    file_.reset();
    const ModelFile& file = files_.back();
    if (declared_.size() != 0 && std::cmp_not_equal(declared_.size(), file.bytes->size())) {
      return InvalidArgument(Printable(file.name), ": the upload has ", file.bytes->size(),
                             " bytes; expected ", declared_.size());
    }
    if (sha256.empty() || absl::EqualsIgnoreCase(sha256, file.sha256)) return absl::OkStatus();
    return DataLoss(Printable(file.name), ": the upload's SHA-256 is ", file.sha256, "; expected ",
                    Quote(sha256));
  }

  const Caller& caller_;
  Registry& registry_;
  Census& census_;
  const std::string model_;
  const uint64_t max_bytes_;
  HeadStart* const head_start_;
  uint64_t total_ = 0;
  uint64_t received_ = 0;
  std::vector<ModelFile> files_;

  // The file that is coming in.
  std::optional<IncomingFile> file_;
  v1::FileInfo declared_;
  bool needs_digest_ = false;
  std::string joined_;

  std::map<std::string, SharedBytes> stored_;  // the files that ranges have named
};

PushOptions PushOptionsOf(const Start& start) {
  return {.automatic = start.automatic(),
          .stage = start.stage(),
          .labels = {start.labels().begin(), start.labels().end()},
          .fit = {.allow_non_finite = start.allow_non_finite(),
                  .allow_narrowing = start.allow_narrowing(),
                  .key = std::string(start.key()),
                  .ignore = {start.ignore().begin(), start.ignore().end()},
                  .partial = start.partial()},
          .base = start.base_version()};
}

ChangeOptions ChangeOptionsOf(const Start& start, const Caller& caller,
                              const grpc::CallbackServerContext& context) {
  ChangeOptions options = OptionsOf(start, caller, context);
  options.dry_run = start.dry_run();
  return options;
}

// Any other model has no steps that a folder's could differ from.
bool PoolsSentences(const ModelStatus& status) {
  return status.current() != nullptr &&
         std::ranges::any_of(status.current()->module->signatures(), [](const Signature& method) {
           return std::ranges::count(method.outputs, "sentence_embedding", &ValueSpec::name) > 0;
         });
}

}  // namespace

// Moves the assets out of the uploaded `files`. The describing files are assets too, but they must
// come in `start`, where they are compared with the module.
absl::StatusOr<std::vector<ModelFile>> TakeAssets(const Start& start,
                                                  std::vector<ModelFile>& files) {
  std::vector<ModelFile> assets;
  for (const auto& [name, text] : start.folder_files()) {
    if (!CheckRelativeName(name).ok() || AssetGroupOf(name).empty()) continue;
    assets.push_back(
        {std::filesystem::path(name).lexically_normal(), Sha256Of(text), StringSource(text)});
  }
  const auto uploaded = std::ranges::stable_partition(files, [](const ModelFile& file) {
    return AssetGroupOf(file.name).empty() || IsDescribingAsset(file.name);
  });
  assets.insert(assets.end(), uploaded.begin(), uploaded.end());
  files.erase(uploaded.begin(), uploaded.end());
  std::ranges::sort(assets, {}, &ModelFile::name);
  const auto twin = std::ranges::adjacent_find(assets, {}, &ModelFile::name);
  if (twin != assets.end()) return InvalidArgument("the upload has ", Quote(twin->name), " twice");
  return assets;
}

absl::Status ReceiveStateDict(Registry& registry, const Caller& caller, uint64_t max_bytes,
                              BlockingReader<v1::UploadStateDictRequest>& stream,
                              v1::Change& change) {
  v1::UploadStateDictRequest first;
  if (!stream.Read(first) || !first.has_start()) return OutOfOrder();
  const Start& start = first.start();
  ABSL_RETURN_IF_ERROR(caller.Check(role::kPush, start.model()));
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, registry.FindToChange(start.model()));
  PushOptions push = PushOptionsOf(start);
  const absl::StatusOr<std::string> description =
      DescriptionOf({start.folder_files().begin(), start.folder_files().end()});
  ABSL_RETURN_IF_ERROR(model->ForModel(description.status()));
  if (AwaitsItsSteps([&](const char* name) { return start.folder_files().contains(name); }) &&
      PoolsSentences(*model->status())) {
    return model->ForModel(
        InvalidArgument("the folder has config_sentence_transformers.json but no "
                        "modules.json, so it is not saved to its end"));
  }
  push.description = *description;
  if (const auto status = model->status(); status->current() != nullptr && !push.fit.partial)
    push.head_start = registry.head_starts().TryStart(model->files(), *status->current(), push.fit);
  Receiver receiver(registry, caller, model->name(), max_bytes, push.head_start.get());
  ABSL_ASSIGN_OR_RETURN(std::vector<ModelFile> files, receiver.ReadAll(stream));
  if (start.folder_files().contains(kAdapterConfig) &&
      std::ranges::count(files, kAdapterConfig, &ModelFile::name) == 0) {
    return model->ForModel(InvalidArgument("the folder has an adapter, but its ", kAdapterConfig,
                                           " is not among the uploaded files"));
  }
  ABSL_ASSIGN_OR_RETURN(push.assets, TakeAssets(start, files));
  std::ranges::stable_partition(files, [](const ModelFile& file) {
    return !IsAdapterFile(file.name) && LooksLikeIndex(*file.bytes);
  });
  return receiver.Report(
      start,
      model->Commit(changes::Push(files, push), ChangeOptionsOf(start, caller, stream.context())),
      change);
}

absl::Status ReceiveModel(Registry& registry, Repository& repository, const Caller& caller,
                          uint64_t max_bytes, BlockingReader<v1::UploadModelRequest>& stream,
                          v1::Change& change) {
  v1::UploadModelRequest first;
  if (!stream.Read(first) || !first.has_start()) return OutOfOrder();
  const Start& start = first.start();
  const std::string name(start.model());
  ABSL_RETURN_IF_ERROR(CheckModelName(name));
  ABSL_RETURN_IF_ERROR(registry.store().CheckChangeable());
  Receiver receiver(registry, caller, name, max_bytes, /*head_start=*/nullptr);
  ABSL_ASSIGN_OR_RETURN(const std::vector<ModelFile> files, receiver.ReadAll(stream));
  ABSL_ASSIGN_OR_RETURN(const FolderContents source, ReadUploadedModel(files));
  return receiver.Report(start,
                         repository.Upload(name, source, PushOptionsOf(start),
                                           ChangeOptionsOf(start, caller, stream.context())),
                         change);
}

}  // namespace torchd
