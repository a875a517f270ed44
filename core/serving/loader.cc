#include "core/serving/loader.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

#include "core/checkpoint/weights.h"
#include "core/format/sha256.h"
#include "core/format/text.h"
#include "core/module/script/script_module.h"

namespace torchd {
namespace {

// Fits and checks the checkpoint, unless the record says how it was fitted when it was accepted.
absl::StatusOr<StateDict> ReadWeights(const ByteSource& file, Version& version) {
  VersionRecord& record = version.record;
  const StateSpec& spec = version.module->state_spec();
  const FitOptions& options = version.config.checkpoint;
  ABSL_ASSIGN_OR_RETURN(const SafetensorsHeader header, ReadSafetensorsHeader(file));
  if (!record.fit.sources.empty()) return ReadFitted(spec, record.fit, file, header);

  ABSL_ASSIGN_OR_RETURN(record.fit, PlanFit(spec, header.entries, options));
  ABSL_ASSIGN_OR_RETURN(StateDict weights, ReadFitted(spec, record.fit, file, header));
  NonFiniteTensors found = FindNonFinite(weights);
  // Until here, the record's list is that of the version that this one is based on.
  if (!options.allow_non_finite) {
    ABSL_RETURN_IF_ERROR(CheckFinite(found, spec, record.infinite_tensors));
  }
  record.infinite_tensors = std::move(found.with_infinity);
  record.metadata = header.metadata;
  return weights;
}

}  // namespace

absl::StatusOr<LoadedModule> LoadModule(std::string_view kind, const ByteSource& file) {
  if (kind == kTorchScript) return LoadScriptModule(file);
  return absl::UnimplementedError(
      absl::StrCat("this torchd cannot load a module of kind ", Quote(kind)));
}

absl::StatusOr<std::shared_ptr<Version>> VersionLoader::Load(const Draft& draft,
                                                             std::shared_ptr<Traffic> traffic,
                                                             const Version* sibling) {
  const VersionRecord& record = draft.record;
  auto version = std::make_unique<Version>();
  version->record = record;
  version->traffic = std::move(traffic);
  const std::string& model = version->traffic->model;

  ABSL_ASSIGN_OR_RETURN(const auto config_file, Open(model, draft, record.config));
  ABSL_ASSIGN_OR_RETURN(const std::string config_json, ReadAll(*config_file));
  ABSL_ASSIGN_OR_RETURN(version->config, ParseModelConfig(config_json));
  if (version->config.batching.max_size < 2) version->batching.StopAll();

  StateDict weights;
  if (sibling != nullptr && sibling->record.module.sha256 == record.module.sha256 &&
      !record.checkpoint.empty()) {
    version->module = sibling->module;
  } else {
    ABSL_ASSIGN_OR_RETURN(LoadedModule loaded, OpenModule(model, draft));
    version->module = std::move(loaded.module);
    if (record.checkpoint.empty()) weights = std::move(loaded.own_weights);
  }
  ABSL_ASSIGN_OR_RETURN(version->interface,
                        Interface::Create(version->module->signatures(), version->config));

  version->sampled_at = std::vector<std::atomic<int64_t>>(version->interface.signatures().size());

  if (!record.checkpoint.empty()) {
    ABSL_ASSIGN_OR_RETURN(const auto file, Open(model, draft, record.checkpoint[0]));
    absl::StatusOr<StateDict> read = ReadWeights(*file, *version);
    if (!read.ok()) return Annotate(read.status(), Printable(record.checkpoint[0].name));
    weights = *std::move(read);
  }
  ABSL_ASSIGN_OR_RETURN(version->prepared, version->module->Prepare(weights));
  while (version->replicas.size() < replicas_) {
    ABSL_ASSIGN_OR_RETURN(version->replicas.emplace_back(), version->prepared->Clone());
  }
  return std::shared_ptr<Version>(
      version.release(), [this](Version* unused) { reaper_.Post([unused] { delete unused; }); });
}

absl::StatusOr<StateDict> VersionLoader::OwnWeights(std::string_view model,
                                                    const VersionRecord& record) {
  ABSL_ASSIGN_OR_RETURN(LoadedModule loaded, OpenModule(model, {.record = record}));
  if (const std::string& reason = loaded.module->state_spec().fixed_reason; !reason.empty()) {
    return absl::FailedPreconditionError(
        absl::StrCat("the module has no state dict to download: ", reason));
  }
  return std::move(loaded.own_weights);
}

absl::StatusOr<std::unique_ptr<ByteSource>> VersionLoader::Open(std::string_view model,
                                                                const Draft& draft,
                                                                const StoredFile& file) {
  for (const std::unique_ptr<StagedBlob>& blob : draft.blobs) {
    if (blob->Finish().sha256 == file.sha256) return blob->Open();
  }
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<ByteSource> source, store_.OpenBlob(model, file));
  ABSL_ASSIGN_OR_RETURN(const std::string digest, Sha256Of(*source));
  if (digest != file.sha256) {
    return absl::DataLossError(absl::StrCat("the stored copy of ", Quote(file.name),
                                            " is damaged: its SHA-256 is no longer ", file.sha256));
  }
  return source;
}

absl::StatusOr<LoadedModule> VersionLoader::OpenModule(std::string_view model, const Draft& draft) {
  ABSL_ASSIGN_OR_RETURN(const auto file, Open(model, draft, draft.record.module));
  absl::StatusOr<LoadedModule> loaded = load_module_(draft.record.module_kind, *file);
  if (!loaded.ok()) return Annotate(loaded.status(), Printable(draft.record.module.name));
  return loaded;
}

}  // namespace torchd
