#include "core/serving/loader.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

#include "core/checkpoint/declared_ties.h"
#include "core/checkpoint/weights.h"
#include "core/format/sha256.h"
#include "core/format/text.h"
#include "core/module/aoti/served_package.h"
#include "core/module/eager/served_eager.h"
#include "core/module/script/served_script.h"
#include "core/tensor/device.h"

namespace torchd {
namespace {

// Fits and checks the checkpoint, unless the record says how it was fitted when it was accepted.
absl::StatusOr<StateDict> ReadWeights(const ByteSource& file, Version& version) {
  VersionRecord& record = version.record;
  const FitOptions& options = version.config.checkpoint;
  ABSL_ASSIGN_OR_RETURN(const StateSpec spec,
                        WithDeclaredTies(version.module->state_spec(), options));
  ABSL_ASSIGN_OR_RETURN(const KindHierarchy kinds, KindHierarchy::Create(version.config.kinds));
  ABSL_ASSIGN_OR_RETURN(const SafetensorsHeader header, ReadSafetensorsHeader(file));
  const bool is_new = record.fit.sources.empty();
  if (is_new) {
    ABSL_ASSIGN_OR_RETURN(record.fit, PlanFit(spec, header.entries, options));
  }
  ABSL_ASSIGN_OR_RETURN(StateDict weights, ReadFitted(spec, record.fit, file, header, kinds));
  ABSL_RETURN_IF_ERROR(MergeDeclaredTies(version.module->state_spec(), options, weights));
  if (!is_new) return weights;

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

absl::StatusOr<LoadedModule> LoadModule(std::string_view kind, const ByteSource& file,
                                        c10::Device device) {
  if (kind == kTorchScript) return LoadScriptModule(file, device);
  if (kind == kEager) return LoadEagerModule(file, device);
  if (kind == kAotInductor) return LoadPackage(file, device);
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

  ABSL_ASSIGN_OR_RETURN(version->config, OpenConfig(model, draft));
  if (version->config.batching.max_size < 2) version->batching.StopAll();

  StateDict weights;
  if (sibling != nullptr && sibling->record.module.sha256 == record.module.sha256 &&
      sibling->config.device == version->config.device && !record.checkpoint.empty()) {
    version->module = sibling->module;
  } else {
    ABSL_ASSIGN_OR_RETURN(LoadedModule loaded, OpenModule(model, draft, version->config.device));
    version->module = std::move(loaded.module);
    if (record.checkpoint.empty()) weights = std::move(loaded.own_weights);
  }
  ABSL_ASSIGN_OR_RETURN(version->interface,
                        Interface::Create(version->module->signatures(), version->config));

  version->sampled_at = std::vector<std::atomic<int64_t>>(version->interface.signatures().size());

  if (!record.checkpoint.empty()) {
    ABSL_ASSIGN_OR_RETURN(weights, OpenWeights(model, draft, *version));
  } else if (version->module->state_spec().needs_checkpoint) {
    return absl::InvalidArgumentError(
        "the module has no weights of its own; put a model.safetensors beside its config.json");
  }
  ABSL_ASSIGN_OR_RETURN(version->prepared, version->module->Prepare(weights));
  while (version->replicas.size() < replicas_) {
    ABSL_ASSIGN_OR_RETURN(version->replicas.emplace_back(), version->prepared->Clone());
  }
  return std::shared_ptr<Version>(
      version.release(), [this](Version* unused) { reaper_.Post([unused] { delete unused; }); });
}

absl::StatusOr<LoadedModule> VersionLoader::Reload(std::string_view model,
                                                   const VersionRecord& record) {
  const Draft stored{.record = record};
  ABSL_ASSIGN_OR_RETURN(const ModelConfig config, OpenConfig(model, stored));
  // Only compiled code needs its device to be read.
  return OpenModule(model, stored, record.module_kind == kAotInductor ? config.device : "cpu");
}

absl::StatusOr<std::string> VersionLoader::Export(std::string_view model,
                                                  const VersionRecord& record) {
  if (record.module_kind != kTorchScript) {
    return absl::FailedPreconditionError(
        absl::StrCat("only TorchScript can be exported, and version ", record.number, " is ",
                     Quote(record.module_kind), "; `torchctl pull` downloads its weights"));
  }
  const Draft stored{.record = record};
  ABSL_ASSIGN_OR_RETURN(const auto file, Open(model, stored, record.module));
  if (record.checkpoint.empty()) return ExportScriptModule(*file, nullptr);
  Version version{.record = record};
  ABSL_ASSIGN_OR_RETURN(version.config, OpenConfig(model, stored));
  {
    ABSL_ASSIGN_OR_RETURN(LoadedModule loaded, LoadScriptModule(*file, c10::kCPU));
    version.module = std::move(loaded.module);
  }
  ABSL_ASSIGN_OR_RETURN(const StateDict weights, OpenWeights(model, stored, version));
  return ExportScriptModule(*file, &weights);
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

absl::StatusOr<ModelConfig> VersionLoader::OpenConfig(std::string_view model, const Draft& draft) {
  ABSL_ASSIGN_OR_RETURN(const auto file, Open(model, draft, draft.record.config));
  ABSL_ASSIGN_OR_RETURN(const std::string json, ReadAll(*file));
  return ParseModelConfig(json);
}

absl::StatusOr<LoadedModule> VersionLoader::OpenModule(std::string_view model, const Draft& draft,
                                                       const std::string& device) {
  ABSL_ASSIGN_OR_RETURN(const c10::Device found, FindDevice(device));
  ABSL_ASSIGN_OR_RETURN(const auto file, Open(model, draft, draft.record.module));
  absl::StatusOr<LoadedModule> loaded = LoadModule(draft.record.module_kind, *file, found);
  if (!loaded.ok()) return Annotate(loaded.status(), Printable(draft.record.module.name));
  return loaded;
}

absl::StatusOr<StateDict> VersionLoader::OpenWeights(std::string_view model, const Draft& draft,
                                                     Version& version) {
  const StoredFile& checkpoint = draft.record.checkpoint[0];
  ABSL_ASSIGN_OR_RETURN(const auto file, Open(model, draft, checkpoint));
  absl::StatusOr<StateDict> weights = ReadWeights(*file, version);
  if (!weights.ok()) return Annotate(weights.status(), Printable(checkpoint.name));
  return weights;
}

}  // namespace torchd
