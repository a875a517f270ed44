#include "core/loading/draft.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <string_view>
#include <utility>

#include "core/base/text.h"
#include "core/checkpoint/zip_archive.h"
#include "core/config/config_json.h"
#include "core/format/assets.h"
#include "core/format/model_layout.h"
#include "core/format/sha256.h"
#include "core/loading/module_kinds.h"
#include "core/loading/version_files.h"
#include "core/models/catalog.h"
#include "core/models/descriptions.h"
#include "core/store/extents.h"

namespace torchd {
namespace {

// The newest versions whose bytes a draft may share, besides the version that it builds on.
constexpr size_t kNewestShared = 3;

// Verifies the checksums inside the file, if it is a zip archive.
absl::Status CheckIfArchive(const ModelFile& file) {
  std::string start(2, ' ');
  if (!file.bytes->ReadAt(0, start).ok() || start != "PK") return absl::OkStatus();
  // If the archive cannot even be opened, loading it will say why.
  const auto archive = ZipArchive::Open(file.bytes);
  return archive.ok() ? Annotate((*archive)->CheckMembers(), Printable(file.name))
                      : absl::OkStatus();
}

void NoteTimeOf(std::span<const ModelFile> files, VersionRecord& record) {
  const std::optional<absl::Time> newest =
      std::ranges::max(files, {}, &ModelFile::modified).modified;
  record.weights_time = newest ? TimeAsText(*newest) : "";
}

void DropCheckpoint(VersionRecord& record) {
  record.checkpoint.clear();
  record.adapter.clear();
  record.base = 0;
  record.fit = {};
  record.metadata.clear();
  record.kinds.clear();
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

std::map<std::string, std::string> DigestsByGroup(std::span<const ModelFile> assets) {
  std::vector<StoredFile> stored;
  for (const ModelFile& file : assets) stored.push_back({Printable(file.name), file.sha256});
  std::ranges::sort(stored, {}, &StoredFile::name);
  return DigestsByGroup(stored);
}

std::vector<StagedBlob*> Draft::BlobsToStore() const {
  const std::set<std::string> named = record.blobs();
  std::vector<StagedBlob*> needed;
  for (const std::shared_ptr<StagedBlob>& blob : blobs) {
    if (named.contains(blob->Finish().sha256)) needed.push_back(blob.get());
  }
  return needed;
}

Drafter::Drafter(const VersionFiles& files, const Manifest& manifest, Draft& draft)
    : files_(files), draft_(draft) {
  sharing_.push_back(draft.record.number != 0 ? draft.record.number : manifest.current());
  for (const int64_t number :
       manifest.versions | std::views::reverse | std::views::take(kNewestShared))
    sharing_.push_back(number);
}

absl::StatusOr<StoredFile> Drafter::Add(const ModelFile& file) {
  if (file.bytes->size() >= kSmallestSharedFile) {
    std::set<int64_t> indexed;
    for (const int64_t number : std::exchange(sharing_, {})) {
      if (number == 0 || !indexed.insert(number).second) continue;
      const VersionRecord record = files_.ReadRecord(number).value_or(VersionRecord());
      for (const StoredFile* stored : record.files())
        files_.stored().Offer(*stored, {}, /*may_read=*/indexed.size() == 1, index_);
    }
  }
  ABSL_RETURN_IF_ERROR(CheckIfArchive(file));
  return files_.stored().Add(file, index_, draft_.blobs);
}

absl::Status Drafter::ApplyModule(const VersionParts& parts) {
  VersionRecord& record = draft_.record;
  ABSL_ASSIGN_OR_RETURN(record.module, Add(parts.module));
  draft_.has_new_module = true;
  record.module_kind = parts.module_kind;
  record.exported_from = SettingsIn(parts.module_description);
  record.allows_non_finite = false;
  record.infinite_tensors.clear();
  record.assets.clear();
  DropCheckpoint(record);
  NoteTimeOf({&parts.module, 1}, record);
  // A TorchScript file often has the same weights as the checkpoint beside it.
  files_.stored().Offer(record.module, draft_.blobs, /*may_read=*/false, index_);
  return absl::OkStatus();
}

std::string Drafter::EagerConfig() const {
  if (draft_.record.module_kind != kEager) return "";
  const absl::StatusOr<SharedBytes> file = files_.Open(draft_, draft_.record.module);
  return file.ok() ? ReadAll(**file).value_or("") : "";
}

absl::Status Drafter::ApplyCheckpoint(std::span<const ModelFile> files,
                                      const std::string& description) {
  draft_.description = description;
  if (files.empty()) return InvalidArgument("the checkpoint has no files");
  VersionRecord& record = draft_.record;

  if (record.base != 0) {
    ABSL_ASSIGN_OR_RETURN(const VersionRecord base, files_.ReadRecord(record.base));
    record.assets = base.assets;
    record.precision = base.precision;  // the choice that is tried first
  }
  const bool has_adapter = std::ranges::count(files, kAdapterConfig, &ModelFile::name) > 0;
  const auto is_adapter = [&](const ModelFile& file) {
    return has_adapter && IsAdapterFile(file.name);
  };
  if (!std::ranges::all_of(files, is_adapter)) {
    const std::string config = description.empty() || draft_.asked.partial
                                   ? ""
                                   : BuiltInModuleFor(description, EagerConfig());
    if (!config.empty()) {
      const std::string differences = DifferencesFrom({.config = EagerConfig()}, config);
      draft_.notes.push_back("took the folder's config, which differs in " +
                             (differences.empty() ? "its sizes or steps" : differences));

      ABSL_ASSIGN_OR_RETURN(
          record.module,
          Add({.name = "config.json", .sha256 = Sha256Of(config), .bytes = StringSource(config)}));
      draft_.has_new_module = true;
    }
    DropCheckpoint(record);
    draft_.has_new_weights = true;
    if (has_adapter) draft_.merge_check = MergeCheck::kRefuseIfUnsure;
  } else if (HasWeightedSteps(description)) {
    return InvalidArgument(
        "the adapter was saved with a Dense step, which may have been trained too; merge the "
        "adapter, and push the whole model");
  } else if (record.base == 0 && !draft_.has_new_module) {
    record.base = record.number;
  }
  record.adapter.clear();
  draft_.has_new_adapter = has_adapter;
  NoteTimeOf(files, record);
  for (const ModelFile& file : files) {
    ABSL_ASSIGN_OR_RETURN(StoredFile stored, Add(file));
    (is_adapter(file) ? record.adapter : record.checkpoint).push_back(std::move(stored));
  }
  return absl::OkStatus();
}

absl::Status Drafter::ApplyAssets(std::span<const ModelFile> files) {
  std::vector<StoredFile>& assets = draft_.record.assets;
  const std::vector<StoredFile> before = assets;
  for (const ModelFile& file : files) DropAssets(AssetGroupOf(file.name));
  for (const ModelFile& file : files) {
    if (file.bytes->size() > kMaxAssetSize) {
      return InvalidArgument(Quote(file.name), " is larger than the limit of ",
                             HumanBytes(kMaxAssetSize), " for such a file");
    }
    const auto same = std::ranges::find(before, file.sha256, &StoredFile::sha256);
    ExtentIndex none;  // an asset is shared whole, or not at all
    ABSL_ASSIGN_OR_RETURN(
        assets.emplace_back(),
        same != before.end() ? *same : files_.stored().Add(file, none, draft_.blobs));
    assets.back().name = Printable(file.name);
  }
  std::ranges::sort(assets, {}, &StoredFile::name);
  return absl::OkStatus();
}

void Drafter::DropAssets(std::string_view group) {
  std::erase_if(draft_.record.assets,
                [&](const StoredFile& file) { return AssetGroupOf(file.name) == group; });
}

absl::Status Drafter::ApplyConfig(ModelConfig config) {
  ABSL_RETURN_IF_ERROR(Validate(config));
  if (!config.stated.batching) {
    const BuiltInFacts built_in = FactsOfBuiltIn(EagerConfig()).value_or(BuiltInFacts());
    if (!built_in.computation.empty())
      config.batching.max_size =
          built_in.takes_only_text ? kDefaultTextBatchSize : kDefaultBatchSize;
  }
  ExtentIndex none;  // manifests name configs too, and only as whole blobs
  ABSL_ASSIGN_OR_RETURN(
      draft_.record.config,
      files_.stored().Add({.name = "config.json", .bytes = StringSource(ToJson(config))}, none,
                          draft_.blobs));
  draft_.stated = config.stated;
  return absl::OkStatus();
}

absl::Status Drafter::ApplyWeights(const VersionParts& parts) {
  if (parts.checkpoint.empty()) return absl::OkStatus();

  // An adapter by itself is for the module's own weights.
  if (IsAdapterFile(parts.checkpoint[0].name)) DropCheckpoint(draft_.record);
  ABSL_RETURN_IF_ERROR(ApplyCheckpoint(parts.checkpoint, parts.checkpoint_description));
  draft_.record.base = 0;
  if (draft_.has_new_adapter) {
    // Merging comes after training, so weights that are older than the adapter cannot include it.
    // Copying can reorder the times of one folder's files, so only a source's adapter is trusted.
    const ModelFile& weights =
        IsAdapterFile(parts.checkpoint[0].name) ? parts.module : parts.checkpoint[0];
    const bool is_later =
        parts.adapter_came_alone && weights.modified < parts.checkpoint.back().modified;
    draft_.merge_check = is_later ? MergeCheck::kRefuseIfMerged : MergeCheck::kRefuseIfUnsure;
  }
  return absl::OkStatus();
}

absl::Status Drafter::ApplyAllParts(const VersionParts& parts) {
  ABSL_RETURN_IF_ERROR(ApplyModule(parts));
  ABSL_RETURN_IF_ERROR(ApplyWeights(parts));
  ABSL_RETURN_IF_ERROR(ApplyAssets(parts.assets));
  ABSL_RETURN_IF_ERROR(ApplyAssets(parts.source_assets));
  return ApplyConfig(parts.config);
}

}  // namespace torchd
