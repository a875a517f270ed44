#include "core/transfer/downloads.h"

#include <ranges>
#include <utility>

#include "core/checkpoint/weights.h"
#include "core/format/assets.h"
#include "core/format/safetensors_file.h"
#include "core/loading/export.h"
#include "core/loading/module_kinds.h"
#include "core/models/descriptions.h"
#include "core/models/folder_description.h"

namespace torchd {
namespace {

absl::StatusOr<SharedBytes> Rewritten(const Model& model, const VersionRecord& record,
                                      const DownloadOptions& options) {
  const std::shared_ptr<const ModelStatus> status = model.status();
  const Draft draft{.record = record};
  ABSL_ASSIGN_OR_RETURN(StoredWeights stored,
                        model.files().OpenWeights(draft, status->ModuleOf(record)));
  ABSL_ASSIGN_OR_RETURN(Contents fitted, model.files().Merged(draft, stored));
  if (!record.adapter.empty()) {
    ABSL_ASSIGN_OR_RETURN(stored.dict, model.files().OpenAdapterDict(draft));
  }
  AddTiedNames(stored.spec, fitted);
  absl::StatusOr<Contents> chosen = options.fitted ? fitted : std::move(stored.dict);
  if (!options.tensors.empty()) {
    chosen = Subset(*std::move(chosen), options.tensors);
    // People know a tensor by the module's name, whatever the file calls it.
    if (!chosen.ok() && !options.fitted) {
      if (absl::StatusOr<Contents> named = Subset(std::move(fitted), options.tensors); named.ok())
        chosen = std::move(named);
    }
    ABSL_RETURN_IF_ERROR(chosen.status());
  }
  // transformers refuses a file that has metadata without this.
  if (options.fitted && !chosen->metadata.empty()) chosen->metadata.emplace("format", "pt");
  return WriteSafetensors(*std::move(chosen), {.plain_dtypes = options.fitted});
}

// A file that stayed from another tokenizer could be loaded in place of the version's.
absl::Status CheckNoOtherAssets(const VersionRecord& record, std::span<const std::string> names) {
  const std::map<std::string, std::string> groups = DigestsByGroup(record.assets);
  for (const std::string& name : names) {
    if (!groups.contains(std::string(AssetGroupOf(name))) ||
        std::ranges::count(record.assets, name, &StoredFile::name) > 0)
      continue;
    return FailedPrecondition("the folder has ", Quote(name), ", which is not one of version ",
                              record.number,
                              "'s assets and could change its answers; remove that file, or choose "
                              "another folder");
  }
  return absl::OkStatus();
}

// The folder would take the weights without complaint, and answer wrongly with them.
absl::Status CheckFolderSuits(const Model& model, const VersionRecord& record,
                              const DescribingFiles& folder) {
  const std::string description = DescriptionOf(folder).value_or("");
  if (description.empty()) return absl::OkStatus();
  const std::string differences = DifferencesFrom(
      model.files().Described({.record = record}, record).value_or(DescribedModule()), description);
  if (differences.empty()) return absl::OkStatus();
  return FailedPrecondition(
      "the folder describes another model than version ", record.number, ": it differs in ",
      differences, "; choose another folder, to which `torchctl export` can add the module");
}

}  // namespace

absl::StatusOr<Download> OpenStateDict(const Model& model, int64_t number,
                                       const DownloadOptions& options) {
  Download download;
  ABSL_ASSIGN_OR_RETURN(download.record, model.Record(number, &download.pin));
  ABSL_RETURN_IF_ERROR(CheckFolderSuits(model, download.record, options.files_beside));
  std::vector<StoredFile> as_stored;
  if (options.fitted || !options.tensors.empty() || download.record.weight_files().empty()) {
    absl::StatusOr<SharedBytes> bytes = Rewritten(model, download.record, options);
    ABSL_RETURN_IF_ERROR(model.ForModel(bytes.status()));
    download.files.push_back({.name = "model.safetensors", .bytes = *std::move(bytes)});
  } else {
    as_stored = download.record.weight_files();
  }
  if (options.with_assets) {
    ABSL_RETURN_IF_ERROR(CheckNoOtherAssets(download.record, options.names_beside));
    // Beside an adapter, a config.json would make Python look for whole weights.
    const bool is_lone_adapter = download.record.base != 0 && !as_stored.empty();
    for (const StoredFile& asset : download.record.assets) {
      if (!is_lone_adapter || asset.name != "config.json") as_stored.push_back(asset);
    }
  }
  for (const StoredFile& stored : as_stored) {
    ModelFile& file = download.files.emplace_back(ModelFile{stored.name, stored.sha256});
    ABSL_ASSIGN_OR_RETURN(file.bytes, model.files().stored().OpenToCopy(stored));
  }
  return download;
}

absl::StatusOr<SharedBytes> OpenStoredFile(const Model& model, const std::string& digest) {
  const Manifest manifest = model.status()->manifest;
  std::vector<int64_t> numbers = manifest.versions;
  numbers.push_back(manifest.current());
  const VersionFiles& files = model.files();
  for (const int64_t number : std::views::reverse(numbers)) {
    const VersionRecord record = files.ReadRecord(number).value_or(VersionRecord());
    for (const VersionRecord& each : {record, files.WithSha256(record, manifest, false)}) {
      for (const StoredFile* file : each.files()) {
        if (!digest.empty() && file->id() == digest) return files.stored().OpenToCopy(*file);
      }
    }
  }
  return NotFound("no version has it");
}

absl::StatusOr<Download> ExportModule(const Model& model, int64_t number) {
  Download download;
  ABSL_ASSIGN_OR_RETURN(download.record, model.Record(number, &download.pin));
  absl::StatusOr<std::string> bytes = ExportVersion(model.files(), download.record);
  ABSL_RETURN_IF_ERROR(model.ForModel(bytes.status()));
  const std::string& kind = download.record.module_kind;
  download.files.push_back({.name = kind == kEager     ? "config.json"
                                    : kind == kProgram ? "model.pt2"
                                                       : "model.pt",
                            .bytes = StringSource(*std::move(bytes))});
  return download;
}

absl::StatusOr<VersionDiff> DiffVersions(const Model& model, int64_t before, int64_t after) {
  Pins::Pin first_pin;
  Pins::Pin second_pin;
  Draft first;
  Draft second;
  ABSL_ASSIGN_OR_RETURN(first.record, model.Record(before, &first_pin));
  ABSL_ASSIGN_OR_RETURN(second.record, model.Record(after, &second_pin));
  absl::StatusOr<VersionDiff> diff = DiffDrafts(model.files(), *model.status(), first, second);
  ABSL_RETURN_IF_ERROR(model.ForModel(diff.status()));
  return diff;
}

absl::StatusOr<ModuleReport> InspectModule(const Model& model, int64_t number) {
  ModuleReport report;
  Pins::Pin pin;
  ABSL_ASSIGN_OR_RETURN(report.record, model.Record(number, &pin));
  const std::shared_ptr<const ModelStatus> status = model.status();
  const Module* module = status->ModuleOf(report.record);
  absl::StatusOr<LoadedModule> loaded;
  if (module == nullptr) {
    loaded = model.files().OpenModuleToRead({.record = report.record});
    ABSL_RETURN_IF_ERROR(model.ForModel(loaded.status()));
    module = loaded->module.get();
  }
  ABSL_ASSIGN_OR_RETURN(report.inspection, module->Inspect());
  report.tensors = module->state_spec().tensors;
  return report;
}

}  // namespace torchd
