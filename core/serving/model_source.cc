#include "core/serving/model_source.h"

#include <fnmatch.h>

#include <algorithm>
#include <filesystem>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"

#include "core/base/text.h"
#include "core/checkpoint/zip_archive.h"
#include "core/config/config_json.h"
#include "core/models/descriptions.h"
#include "core/models/sentence_pooling.h"

namespace torchd {
namespace {

// Gives `draft` a copy of the file that nothing else can change.
absl::StatusOr<StoredFile> Adopt(const ModelFile& file, Store& store, Draft& draft) {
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

// The same, for a module or a checkpoint, which may be a zip archive with checksums of its own.
absl::StatusOr<StoredFile> AdoptIntact(const ModelFile& file, Store& store, Draft& draft) {
  ABSL_ASSIGN_OR_RETURN(StoredFile stored, Adopt(file, store, draft));
  const auto is_copy = [&](const auto& blob) { return blob->Finish().sha256 == stored.sha256; };
  ABSL_ASSIGN_OR_RETURN(SharedBytes copy, (*std::ranges::find_if(draft.blobs, is_copy))->Open());
  std::string start(2, ' ');
  if (!copy->ReadAt(0, start).ok() || start != "PK") return stored;
  // Loading says what is wrong with a file that is no sound archive.
  if (const auto archive = ZipArchive::Open(std::move(copy)); archive.ok()) {
    ABSL_RETURN_IF_ERROR(Annotate((*archive)->CheckMembers(), stored.name));
  }
  return stored;
}

// Whether the pattern leads to the path, to a folder that holds it, or to something inside it.
bool Covers(const std::string& pattern, const std::string& path) {
  const std::filesystem::path wanted = std::filesystem::path(pattern).lexically_normal();
  const std::filesystem::path found = std::filesystem::path(path).lexically_normal();
  const auto [rest, other] = std::ranges::mismatch(wanted, found, [](const auto& a, const auto& b) {
    return a.empty() || b.empty() || fnmatch(a.c_str(), b.c_str(), 0) == 0;
  });
  return rest == wanted.end() || other == found.end();
}

// `files` are where the weights come from now.
void DropCheckpoint(std::span<const ModelFile> files, VersionRecord& record) {
  record.checkpoint.clear();
  record.fit = {};
  record.metadata.clear();
  record.kinds.clear();
  const std::optional<absl::Time> newest =
      std::ranges::max(files, {}, &ModelFile::modified).modified;
  record.weights_time = newest ? TimeAsText(*newest) : "";
}

absl::Status ApplyWeightsOf(const FolderContents& source, Manifest& manifest, Store& store,
                            Draft& draft) {
  if (source.checkpoint.empty()) return absl::OkStatus();
  manifest.seen.checkpoint = DigestOf(source.checkpoint);
  ABSL_RETURN_IF_ERROR(ApplyCheckpoint(source.checkpoint, store, draft));
  draft.description = source.checkpoint_description;
  return absl::OkStatus();
}

// Whether the source has weights that are news, and notes how far it has been followed.
bool TakeNews(const FolderContents& source, Manifest& manifest) {
  const Followed last = manifest.followed;
  const Followed offered = source.from_bucket.value_or(Followed{
      Printable(source.follows.path), Printable(source.followed_path), TimeAsText(absl::Now())});
  const absl::Time written = source.checkpoint.empty()
                                 ? absl::InfinitePast()
                                 : source.checkpoint[0].modified.value_or(absl::Now());
  // While a new source has no checkpoint yet, the folder's own is taken if it is written anew.
  const bool is_stale = offered.path.empty()
                            ? offered.pattern == last.pattern || written < TimeIn(last.time)
                            : GoesBackwards(offered, written, last, source.folder);
  if (!offered.pattern.empty() && !last.path.empty() && is_stale) return false;
  if (offered.pattern != last.pattern || offered.path != last.path || offered.stamp != last.stamp)
    manifest.followed = offered;
  if (source.checkpoint.empty()) return false;
  const std::string digest = DigestOf(source.checkpoint);
  if (std::exchange(manifest.seen.checkpoint, digest) == digest) return false;
  // The folder's own checkpoint is no news just because the source has stopped hiding it.
  return !offered.path.empty() || last.path.empty() || written >= TimeIn(last.time);
}

// Gives the draft's new module the weights that `before` has.
void KeepWeights(const VersionRecord& before, const FolderContents& source, Draft& draft) {
  draft.record.checkpoint = before.checkpoint;
  draft.record.weights_time = before.weights_time;
  draft.record.infinite_tensors = before.infinite_tensors;
  draft.has_new_weights = true;  // to this module
  draft.keeps_weights = true;
  // What they were trained for is best known from their own folder, if that is still there.
  if (DigestOf(source.checkpoint) == PartsOf(before).checkpoint)
    draft.description = source.checkpoint_description;
  if (draft.description.empty() && !source.is_asked_for) draft.made_for = before;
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

bool WasTaken(const Manifest& manifest, const NumberedModule& folder) {
  const auto taken = manifest.folders.taken.find(folder.number);
  return folder.module.ok() && taken != manifest.folders.taken.end() &&
         taken->second == folder.module->sha256;
}

bool IsStored(const Manifest& manifest, const NumberedModule& folder) {
  return WasTaken(manifest, folder) && std::ranges::binary_search(manifest.versions, folder.number);
}

bool IsEarlier(const std::string& path, const std::string& other) {
  const auto is_inside = [](const std::string& inner, const std::string& outer) {
    return inner != outer && inner.starts_with(absl::StrCat(absl::StripSuffix(outer, "/"), "/"));
  };
  return is_inside(path, other) || (NaturalLess(path, other) && !is_inside(other, path));
}

bool GoesBackwards(const Followed& offered, absl::Time written, const Followed& last,
                   const std::string& folder) {
  if (last.path.empty()) return false;
  const auto normal = [&](const std::string& path) {
    return (std::filesystem::path(folder) / path).lexically_normal().native();
  };
  const bool is_older = written <= TimeIn(last.time);
  if (!IsEarlier(normal(offered.path), normal(last.path))) return false;
  // After a run's final weights, the next run's checkpoints may appear in the same folder.
  if (offered.pattern == last.pattern) return is_older || NaturalLess(offered.path, last.path);
  return is_older && Covers(normal(offered.pattern), normal(last.path));
}

absl::Status ApplyChangedParts(const FolderContents& source, Manifest& manifest, Store& store,
                               Draft& draft) {
  VersionRecord& record = draft.record;
  FolderDigests& seen = manifest.seen;
  const bool has_news = TakeNews(source, manifest);
  bool takes_weights = has_news;
  if (source.module.sha256 != seen.module) {
    const VersionRecord before = record;
    ABSL_RETURN_IF_ERROR(ApplyModule(source.module_kind, source.module, store, draft));
    record.exported_from = SettingsIn(source.module_description);
    seen.module = source.module.sha256;
    // A module that is exported again may hold untrained weights.
    const bool follows = !source.follows.path.empty() && !manifest.followed.path.empty();
    // Format 1 left truncate_dim out of a module, so its folder has not changed.
    const bool is_upgrade = before.precision.empty() && source.module_kind == kEager &&
                            absl::StrContains(source.checkpoint_description, kSentenceWidthKey);
    takes_weights = has_news || before.checkpoint.empty() || (!follows && !is_upgrade);
    takes_weights ? seen.checkpoint.clear() : KeepWeights(before, source, draft);
  }
  if (takes_weights) {
    ABSL_RETURN_IF_ERROR(ApplyWeightsOf(source, manifest, store, draft));
  }
  if (source.config_digest != seen.config || record.config.sha256.empty()) {
    ABSL_RETURN_IF_ERROR(ApplyConfig(source.config, store, draft));
    seen.config = source.config_digest;
  }
  return absl::OkStatus();
}

absl::Status ApplyModule(const std::string& kind, const ModelFile& module, Store& store,
                         Draft& draft) {
  ABSL_ASSIGN_OR_RETURN(draft.record.module, AdoptIntact(module, store, draft));
  draft.has_new_module = true;
  draft.record.exported_from.clear();
  draft.record.allows_non_finite = false;
  draft.record.module_kind = kind;
  draft.record.infinite_tensors.clear();
  DropCheckpoint({&module, 1}, draft.record);
  return absl::OkStatus();
}

absl::Status ApplyConfig(const ModelConfig& config, Store& store, Draft& draft) {
  ABSL_RETURN_IF_ERROR(Validate(config));
  draft.stated = config.stated;
  ABSL_ASSIGN_OR_RETURN(
      draft.record.config,
      Adopt({.name = "config.json", .bytes = StringSource(ToJson(config))}, store, draft));
  return absl::OkStatus();
}

absl::Status ApplyCheckpoint(std::span<const ModelFile> files, Store& store, Draft& draft) {
  if (files.empty()) return absl::InvalidArgumentError("the checkpoint has no files");
  DropCheckpoint(files, draft.record);
  draft.has_new_weights = true;
  for (const ModelFile& file : files) {
    ABSL_ASSIGN_OR_RETURN(draft.record.checkpoint.emplace_back(), AdoptIntact(file, store, draft));
  }
  return absl::OkStatus();
}

}  // namespace torchd
