#include "core/serving/model_source.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

#include "core/format/text.h"
#include "core/serving/config_json.h"

namespace torchd {
namespace {

// Gives `draft` a copy of the file that nothing else can change.
absl::StatusOr<StoredFile> Adopt(const SourceFile& file, Store& store, Draft& draft) {
  std::shared_ptr<StagedBlob> blob = file.staged;
  if (blob == nullptr) {
    ABSL_ASSIGN_OR_RETURN(blob, store.Stage(Printable(file.name)));
    ABSL_RETURN_IF_ERROR(
        ForEachChunk(*file.bytes, [&](std::string_view chunk) { return blob->Append(chunk); }));
    if (!file.sha256.empty() && blob->Finish().sha256 != file.sha256) {
      return absl::UnavailableError(
          absl::StrCat(Quote(file.name), " changed while it was being read"));
    }
  }
  if (std::ranges::count(draft.blobs, blob) == 0) draft.blobs.push_back(blob);
  return StoredFile{Printable(file.name), blob->Finish().sha256, blob->Finish().size};
}

// `files` are where the weights come from now.
void DropCheckpoint(std::span<const SourceFile> files, VersionRecord& record) {
  record.checkpoint.clear();
  record.fit = {};
  record.metadata.clear();
  record.kinds.clear();
  const std::optional<absl::Time> newest =
      std::ranges::max(files, {}, &SourceFile::modified).modified;
  record.weights_time = newest ? TimeAsText(*newest) : "";
}

absl::Status ApplyChangedWeights(const ModelSource& source, bool new_module, Manifest& manifest,
                                 Store& store, Draft& draft) {
  const Followed last = manifest.followed;
  const Followed offered = source.from_bucket.value_or(
      Followed{Printable(source.config.source.path), Printable(source.followed_path),
               TimeAsText(absl::Now())});
  if (!new_module && offered.pattern == last.pattern && NaturalLess(offered.path, last.path))
    return absl::OkStatus();
  if (offered.pattern != last.pattern || offered.path != last.path) manifest.followed = offered;
  if (source.checkpoint.empty()) return absl::OkStatus();
  const std::string digest = DigestOf(source.checkpoint);
  if (std::exchange(manifest.seen.checkpoint, digest) == digest) return absl::OkStatus();
  // The folder's own checkpoint is no news just because the source has stopped hiding it.
  const bool was_hidden = !new_module && offered.path.empty() && !last.path.empty() &&
                          source.checkpoint[0].modified < TimeIn(last.time);
  return was_hidden ? absl::OkStatus() : ApplyCheckpoint(source.checkpoint, store, draft);
}

}  // namespace

absl::StatusOr<SourceFile> AsSourceFile(std::shared_ptr<StagedBlob> blob) {
  SourceFile file{.name = blob->Finish().name, .sha256 = blob->Finish().sha256};
  ABSL_ASSIGN_OR_RETURN(file.bytes, blob->Open());
  file.staged = std::move(blob);
  return file;
}

std::string DigestOf(std::span<const SourceFile> files) {
  std::vector<StoredFile> stored;
  for (const SourceFile& file : files) stored.push_back({Printable(file.name), file.sha256});
  return stored.empty() ? "" : DigestOf(std::move(stored));
}

bool WasTaken(const Manifest& manifest, const NumberedModule& folder) {
  const auto taken = manifest.folders.taken.find(folder.number);
  return folder.module.ok() && taken != manifest.folders.taken.end() &&
         taken->second == folder.module->sha256;
}

bool IsStored(const Manifest& manifest, const NumberedModule& folder) {
  return WasTaken(manifest, folder) && std::ranges::binary_search(manifest.versions, folder.number);
}

absl::Status ApplyChangedParts(const ModelSource& source, Manifest& manifest, Store& store,
                               Draft& draft) {
  VersionRecord& record = draft.record;
  FolderDigests& seen = manifest.seen;
  const bool new_module = source.module.sha256 != seen.module;
  if (new_module) {
    ABSL_RETURN_IF_ERROR(ApplyModule(source.module_kind, source.module, store, draft));
    seen.module = source.module.sha256;
    seen.checkpoint.clear();
  }
  ABSL_RETURN_IF_ERROR(ApplyChangedWeights(source, new_module, manifest, store, draft));
  if (source.config_digest != seen.config || record.config.sha256.empty()) {
    ABSL_RETURN_IF_ERROR(ApplyConfig(source.config, store, draft));
    seen.config = source.config_digest;
  }
  return absl::OkStatus();
}

absl::Status ApplyModule(const std::string& kind, const SourceFile& module, Store& store,
                         Draft& draft) {
  ABSL_ASSIGN_OR_RETURN(draft.record.module, Adopt(module, store, draft));
  draft.record.module_kind = kind;
  draft.record.infinite_tensors.clear();
  DropCheckpoint({&module, 1}, draft.record);
  return absl::OkStatus();
}

absl::Status ApplyConfig(const ModelConfig& config, Store& store, Draft& draft) {
  ABSL_RETURN_IF_ERROR(Validate(config));
  draft.has_new_config = true;
  ABSL_ASSIGN_OR_RETURN(
      draft.record.config,
      Adopt({.name = "config.json", .bytes = StringSource(ToJson(config))}, store, draft));
  return absl::OkStatus();
}

absl::Status ApplyCheckpoint(std::span<const SourceFile> files, Store& store, Draft& draft) {
  if (files.empty()) return absl::InvalidArgumentError("the checkpoint has no files");
  DropCheckpoint(files, draft.record);
  draft.has_new_weights = true;
  for (const SourceFile& file : files) {
    ABSL_ASSIGN_OR_RETURN(draft.record.checkpoint.emplace_back(), Adopt(file, store, draft));
  }
  return absl::OkStatus();
}

}  // namespace torchd
