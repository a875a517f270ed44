#include "core/loading/draft.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "core/base/text.h"
#include "core/checkpoint/zip_archive.h"
#include "core/config/config_json.h"
#include "core/models/descriptions.h"

namespace torchd {
namespace {

// Gives `draft` a copy of the file that nothing else can change.
absl::StatusOr<std::shared_ptr<StagedBlob>> Stage(const ModelFile& file, Store& store,
                                                  Draft& draft) {
  std::shared_ptr<StagedBlob> blob = file.staged;
  if (blob == nullptr) {
    ABSL_ASSIGN_OR_RETURN(blob, store.Stage(Printable(file.name)));
    ABSL_RETURN_IF_ERROR(
        ForEachChunk(*file.bytes, [&](std::string_view chunk) { return blob->Append(chunk); }));
    if (!file.sha256.empty() && blob->Finish().sha256 != file.sha256)
      return Unavailable(Quote(file.name), " changed while it was being read");
  }
  if (std::ranges::count(draft.blobs, blob) == 0) draft.blobs.push_back(blob);
  return blob;
}

// Also verifies the checksums inside the file, if it is a zip archive.
absl::StatusOr<StoredFile> StageIntact(const ModelFile& file, Store& store, Draft& draft) {
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<StagedBlob> blob, Stage(file, store, draft));
  StoredFile stored{Printable(file.name), blob->Finish().sha256, blob->Finish().size};
  ABSL_ASSIGN_OR_RETURN(SharedBytes copy, blob->Open());
  std::string start(2, ' ');
  if (!copy->ReadAt(0, start).ok() || start != "PK") return stored;
  // If the archive cannot even be opened, loading it will say why.
  if (const auto archive = ZipArchive::Open(std::move(copy)); archive.ok()) {
    ABSL_RETURN_IF_ERROR(Annotate((*archive)->CheckMembers(), stored.name));
  }
  return stored;
}

// Forgets the record's weights, which will come from `files` instead.
void DropCheckpoint(std::span<const ModelFile> files, VersionRecord& record) {
  record.checkpoint.clear();
  record.fit = {};
  record.metadata.clear();
  record.kinds.clear();
  const std::optional<absl::Time> newest =
      std::ranges::max(files, {}, &ModelFile::modified).modified;
  record.weights_time = newest ? TimeAsText(*newest) : "";
}

}  // namespace

absl::StatusOr<ModelFile> AsModelFile(std::shared_ptr<StagedBlob> blob) {
  ModelFile file{.name = blob->Finish().name, .sha256 = blob->Finish().sha256};
  ABSL_ASSIGN_OR_RETURN(file.bytes, blob->Open());
  file.staged = std::move(blob);
  return file;
}

std::string DigestOf(std::span<const ModelFile> files) {
  std::vector<StoredFile> stored;
  for (const ModelFile& file : files) stored.push_back({Printable(file.name), file.sha256});
  return stored.empty() ? "" : DigestOf(std::move(stored));
}

absl::Status ApplyModule(const VersionParts& parts, Store& store, Draft& draft) {
  VersionRecord& record = draft.record;
  ABSL_ASSIGN_OR_RETURN(record.module, StageIntact(parts.module, store, draft));
  draft.has_new_module = true;
  record.module_kind = parts.module_kind;
  record.exported_from = SettingsIn(parts.module_description);
  record.allows_non_finite = false;
  record.infinite_tensors.clear();
  DropCheckpoint({&parts.module, 1}, record);
  return absl::OkStatus();
}

absl::Status ApplyCheckpoint(std::span<const ModelFile> files, Store& store, Draft& draft) {
  if (files.empty()) return InvalidArgument("the checkpoint has no files");
  DropCheckpoint(files, draft.record);
  draft.has_new_weights = true;
  for (const ModelFile& file : files) {
    ABSL_ASSIGN_OR_RETURN(draft.record.checkpoint.emplace_back(), StageIntact(file, store, draft));
  }
  return absl::OkStatus();
}

absl::Status ApplyConfig(const ModelConfig& config, Store& store, Draft& draft) {
  ABSL_RETURN_IF_ERROR(Validate(config));
  ABSL_ASSIGN_OR_RETURN(
      const std::shared_ptr<StagedBlob> blob,
      Stage({.name = "config.json", .bytes = StringSource(ToJson(config))}, store, draft));
  draft.record.config = blob->Finish();
  draft.stated = config.stated;
  return absl::OkStatus();
}

absl::Status ApplyWeights(const VersionParts& parts, Store& store, Draft& draft) {
  if (parts.checkpoint.empty()) return absl::OkStatus();
  draft.description = parts.checkpoint_description;
  return ApplyCheckpoint(parts.checkpoint, store, draft);
}

absl::Status ApplyAllParts(const VersionParts& parts, Store& store, Draft& draft) {
  ABSL_RETURN_IF_ERROR(ApplyModule(parts, store, draft));
  ABSL_RETURN_IF_ERROR(ApplyWeights(parts, store, draft));
  return ApplyConfig(parts.config, store, draft);
}

}  // namespace torchd
