#include "core/loading/loader.h"

#include <malloc.h>

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/notification.h"

#include "core/base/text.h"
#include "core/checkpoint/choice.h"
#include "core/checkpoint/declared_ties.h"
#include "core/checkpoint/open.h"
#include "core/checkpoint/weights.h"
#include "core/checkpoint/zip_archive.h"
#include "core/config/config_json.h"
#include "core/format/sha256.h"
#include "core/kernels/kernel_cache.h"
#include "core/loading/optimization.h"
#include "core/loading/vetting.h"
#include "core/models/catalog.h"
#include "core/models/descriptions.h"
#include "core/module/aoti/served_package.h"
#include "core/module/script/served_script.h"
#include "core/tensor/device.h"
#include "core/version/padded.h"

namespace torchd {
namespace {

FitOptions Combined(FitOptions options, const FitOptions& asked) {
  options.allow_non_finite |= asked.allow_non_finite;
  options.allow_narrowing |= asked.allow_narrowing;
  options.key_is_required = !asked.key.empty();
  if (options.key_is_required) options.key = asked.key;
  options.ignore = asked.ignore;
  options.partial = asked.partial;
  return options;
}

absl::StatusOr<StoredWeights> OwnWeights(const LoadedModule& loaded) {
  StoredWeights weights;
  weights.spec = loaded.module->state_spec();
  if (!weights.spec.fixed_reason.empty()) {
    return absl::FailedPreconditionError(
        absl::StrCat("the module has no state dict: ", weights.spec.fixed_reason));
  }
  ABSL_ASSIGN_OR_RETURN(weights.dict, ContentsOf(loaded.own_weights));
  weights.dict.metadata = {{"format", "pt"}};
  for (StoredTensor& tensor : weights.dict.tensors) {
    tensor.requires_grad = false;
    weights.fit.sources.emplace(tensor.name, tensor.name);
  }
  return weights;
}

// In the module's dtypes, and with tied tensors counted once.
absl::StatusOr<uint64_t> BytesToRead(const StoredWeights& stored) {
  ABSL_ASSIGN_OR_RETURN(const Contents fitted, Fitted(stored.spec, stored.fit, stored.dict));
  absl::flat_hash_set<const ByteSource*> counted;
  uint64_t bytes = 0;
  for (const StoredTensor& tensor : fitted.tensors) {
    if (counted.insert(tensor.data.get()).second) bytes += tensor.data->size();
  }
  return bytes;
}

absl::StatusOr<Interface> InterfaceOf(const Version& version, const Draft& draft) {
  std::vector<Signature> signatures = version.module->signatures();
  absl::StatusOr<Interface> interface = Interface::Create(signatures, version.config);
  if (interface.ok() || !draft.is_stored || !draft.record.precision.empty()) return interface;
  // Format 1 bound a package's values by their order, whatever config.pbtxt called them.
  for (Signature& signature : signatures) {
    for (ValueSpec& input : signature.inputs) input.call_path.clear();
    for (ValueSpec& output : signature.outputs) output.call_path.clear();
  }
  return Interface::Create(std::move(signatures), version.config);
}

// Loading says what is wrong with a file that is no sound archive.
uint64_t UnpackedSize(const ByteSource& file) {
  const auto archive = ZipArchive::Open(SharedBytes(SharedBytes(), &file));
  return std::max(file.size(), archive.ok() ? (*archive)->UnpackedSize().value_or(0) : 0);
}

// Checks the values of weights that are new, and notes in `record` what they hold.
absl::Status Accept(const StoredWeights& stored, const StateDict& weights, bool allow_non_finite,
                    VersionRecord& record) {
  NonFiniteTensors found = FindNonFinite(weights);
  // Until here, the record's list is that of the version that this one is based on.
  const absl::Status finite = CheckFinite(found, stored.spec, record.infinite_tensors);
  if (!allow_non_finite) {
    ABSL_RETURN_IF_ERROR(finite);
  }
  record.fit = stored.fit;
  if (!finite.ok()) {
    found.with_nan.insert(found.with_nan.end(), found.with_infinity.begin(),
                          found.with_infinity.end());
    found.with_nan.insert(found.with_nan.end(), found.negative_variances.begin(),
                          found.negative_variances.end());
    record.fit.notes.push_back("allowed NaN or infinities in: " + QuoteList(found.with_nan));
  }
  record.infinite_tensors = std::move(found.with_infinity);
  record.metadata = stored.dict.metadata;
  record.kinds.clear();
  for (const auto& [name, tensor] : weights) {
    if (const Kind kind = KindOf(tensor)) record.kinds[name] = kind.name();
  }
  return absl::OkStatus();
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

VersionLoader::VersionLoader(Store& store, Options options)
    : store_(store),
      options_(std::move(options)),
      crashes_(options_.crash_folder),
      budget_(options_.memory, [this] {
        absl::Notification reaped;
        reaper_.Post([&] { reaped.Notify(); });
        reaped.WaitForNotification();
        malloc_trim(0);
      }) {}

absl::StatusOr<std::shared_ptr<Version>> VersionLoader::Load(const Draft& draft,
                                                             std::shared_ptr<Traffic> traffic,
                                                             const Version* sibling) {
  const VersionRecord& record = draft.record;
  auto version = std::make_unique<Version>();
  version->record = record;
  version->traffic = std::move(traffic);
  version->budget = &budget_;
  version->max_check_time = options_.max_check_time;
  const std::string& model = version->traffic->model;
  const auto ticket = census_.Add(model, record.number);
  absl::Cleanup give_up = [&] { census_.Remove(ticket); };

  ABSL_ASSIGN_OR_RETURN(version->config, OpenConfig(model, draft));
  if (version->config.batching.max_size < 2) version->batching.StopAll();
  version->max_run_time = version->config.max_run_time.value_or(options_.max_run_time);
  if (draft.has_new_weights) version->record.allows_non_finite = draft.asked.allow_non_finite;

  StateDict weights;
  if (sibling != nullptr && sibling->record.module.sha256 == record.module.sha256 &&
      sibling->config.device == version->config.device && !record.checkpoint.empty()) {
    version->module = sibling->module;
  } else {
    ABSL_ASSIGN_OR_RETURN(LoadedModule loaded, OpenModule(model, draft, version->config.device));
    version->module = std::move(loaded.module);
    if (record.checkpoint.empty()) weights = std::move(loaded.own_weights);
  }
  if (draft.has_new_module) {
    ABSL_RETURN_IF_ERROR(
        Annotate(VetModule(*version, draft.asked, sibling), Printable(record.module.name)));
  }
  ABSL_ASSIGN_OR_RETURN(version->interface, InterfaceOf(*version, draft));

  version->sampled_at = std::vector<std::atomic<int64_t>>(version->interface.signatures().size());
  version->padding = PaddingOf(version->config, *version->module);

  if (!record.checkpoint.empty()) {
    ABSL_ASSIGN_OR_RETURN(weights, ReadWeights(model, draft, *version));
  } else if (version->module->state_spec().needs_checkpoint) {
    return absl::InvalidArgumentError(
        "the module has no weights of its own; put a model.safetensors beside its config.json");
  }
  ABSL_ASSIGN_OR_RETURN(version->prepared, version->module->Prepare(weights));
  weights.clear();
  if (draft.is_stored) {
    ABSL_RETURN_IF_ERROR(OptimizeAsRecorded(*version));
  } else {
    OptimizeAndRecord(*version);
  }
  while (version->replicas.size() < options_.workers) {
    ABSL_ASSIGN_OR_RETURN(version->replicas.emplace_back(), version->prepared->Clone());
  }
  version->replicas.resize(options_.workers + options_.spare_workers);
  std::move(give_up).Cancel();
  census_.Complete(ticket, *version);
  return std::shared_ptr<Version>(version.release(), [this, ticket](Version* unused) {
    reaper_.Post([this, ticket, unused] {
      census_.Remove(ticket);
      const bool is_unloaded = unused->was_published && unused->traffic->current_version == 0;
      delete unused;
      if (is_unloaded) ForgetKernels();
      census_.NoteFreed();
    });
  });
}

absl::StatusOr<LoadedModule> VersionLoader::Reload(std::string_view model, const Draft& draft) {
  ABSL_ASSIGN_OR_RETURN(const ModelConfig config, OpenConfig(model, draft));
  // Only compiled code needs its device to be read.
  return OpenModule(model, draft, draft.record.module_kind == kAotInductor ? config.device : "cpu");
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
  // The module, its new weights, and the file that is written, which grows by doubling.
  uint64_t bytes = 3 * UnpackedSize(*file);
  for (const StoredFile& part : record.checkpoint) bytes += 3 * part.size;
  ABSL_ASSIGN_OR_RETURN(const MemoryBudget::Reservation room, budget_.Reserve(bytes));
  if (record.checkpoint.empty()) return ExportScriptModule(*file, nullptr);
  Version version{.record = record};
  ABSL_ASSIGN_OR_RETURN(version.config, OpenConfig(model, stored));
  {
    ABSL_ASSIGN_OR_RETURN(LoadedModule loaded, LoadScriptModule(*file, c10::kCPU));
    version.module = std::move(loaded.module);
  }
  ABSL_ASSIGN_OR_RETURN(const StateDict weights,
                        ReadWeights(model, stored, version, /*has_room=*/true));
  return ExportScriptModule(*file, &weights);
}

absl::StatusOr<std::unique_ptr<ByteSource>> VersionLoader::Open(std::string_view model,
                                                                const Draft& draft,
                                                                const StoredFile& file) {
  for (const std::shared_ptr<StagedBlob>& blob : draft.blobs) {
    if (blob->Finish().sha256 == file.sha256) return blob->Open();
  }
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<ByteSource> source, store_.OpenBlob(model, file));
  const absl::StatusOr<std::string> digest = Sha256Of(*source);
  if (absl::IsUnknown(digest.status()))  // EIO, as from a bad sector
    return absl::DataLossError(digest.status().message());
  ABSL_RETURN_IF_ERROR(digest.status());
  if (*digest != file.sha256) {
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
  ABSL_ASSIGN_OR_RETURN(const MemoryBudget::Reservation room, budget_.Reserve(UnpackedSize(*file)));
  absl::StatusOr<LoadedModule> loaded = LoadModule(draft.record.module_kind, *file, found);
  if (!loaded.ok()) return Annotate(loaded.status(), Printable(draft.record.module.name));
  return loaded;
}

absl::Status VersionLoader::CheckComputation(std::string_view model, const Draft& draft) {
  if (draft.description.empty() && !draft.made_for) return absl::OkStatus();
  const auto described = [&](const VersionRecord& record) -> absl::StatusOr<DescribedModule> {
    if (record.module_kind != kEager) return DescribedModule{.exported_from = record.exported_from};
    ABSL_ASSIGN_OR_RETURN(const auto file, Open(model, draft, record.module));
    ABSL_ASSIGN_OR_RETURN(std::string config, ReadAll(*file));
    return DescribedModule{.config = std::move(config)};
  };
  ABSL_ASSIGN_OR_RETURN(const DescribedModule own, described(draft.record));
  if (!draft.description.empty()) {
    ABSL_RETURN_IF_ERROR(CheckDescription(draft.description, own));
  }
  if (!draft.made_for) return absl::OkStatus();
  // If the earlier module is damaged, the new one may be what mends the model.
  return CheckSameEncoder(own, described(*draft.made_for).value_or(own));
}

absl::StatusOr<StoredWeights> VersionLoader::OpenWeights(std::string_view model, const Draft& draft,
                                                         const Module* module) {
  const VersionRecord& record = draft.record;
  LoadedModule loaded;
  if (module == nullptr || record.checkpoint.empty()) {
    ABSL_ASSIGN_OR_RETURN(loaded, Reload(model, draft));
    if (record.checkpoint.empty()) return OwnWeights(loaded);
    module = loaded.module.get();
  }
  ABSL_ASSIGN_OR_RETURN(const ModelConfig config, OpenConfig(model, draft));
  ABSL_RETURN_IF_ERROR(CheckComputation(model, draft));
  std::vector<NamedBytes> files;
  for (const StoredFile& file : record.checkpoint) {
    ABSL_ASSIGN_OR_RETURN(files.emplace_back(NamedBytes{file.name}).bytes,
                          Open(model, draft, file));
  }
  ABSL_ASSIGN_OR_RETURN(const Contents contents, OpenCheckpoint(files));
  StoredWeights weights;
  weights.fit = record.fit;
  ABSL_ASSIGN_OR_RETURN(weights.spec, WithDeclaredTies(module->state_spec(), config.checkpoint));
  if (weights.fit.sources.empty()) {
    absl::StatusOr<Fit> fit =
        FitCheckpoint(weights.spec, contents, Combined(config.checkpoint, draft.asked));
    ABSL_RETURN_IF_ERROR(Annotate(fit.status(), Printable(files[0].name)));
    weights.fit = *std::move(fit);
  }
  ABSL_ASSIGN_OR_RETURN(weights.dict, DictAt(contents, weights.fit.key));
  return weights;
}

absl::StatusOr<StateDict> VersionLoader::ReadWeights(std::string_view model, const Draft& draft,
                                                     Version& version, bool has_room) {
  ABSL_ASSIGN_OR_RETURN(const StoredWeights stored,
                        OpenWeights(model, draft, version.module.get()));
  const FitOptions options = Combined(version.config.checkpoint, draft.asked);
  ABSL_ASSIGN_OR_RETURN(const KindHierarchy kinds, KindHierarchy::Create(version.config.kinds));
  const uint64_t bytes = BytesToRead(stored).value_or(0);  // reading reports what is wrong
  ABSL_ASSIGN_OR_RETURN(const MemoryBudget::Reservation room,
                        has_room ? MemoryBudget::Reservation() : budget_.Reserve(bytes));
  absl::StatusOr<StateDict> weights = ReadFitted(stored.spec, stored.fit, stored.dict, &kinds);
  absl::Status status = weights.status();
  if (status.ok()) status = MergeDeclaredTies(version.module->state_spec(), options, *weights);
  if (status.ok() && draft.has_new_weights)
    status = CheckFixedTensors(*weights, stored.spec, options.optional);
  if (status.ok() && draft.has_new_weights)
    status = Accept(stored, *weights, options.allow_non_finite, version.record);
  ABSL_RETURN_IF_ERROR(Annotate(status, Printable(draft.record.checkpoint[0].name)));
  return weights;
}

}  // namespace torchd
