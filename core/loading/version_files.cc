#include "core/loading/version_files.h"

#include <algorithm>
#include <ranges>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "c10/core/Device.h"
#include "c10/core/impl/DeviceGuardImplInterface.h"

#include "core/adapter/merge.h"
#include "core/base/text.h"
#include "core/base/units.h"
#include "core/checkpoint/choice.h"
#include "core/checkpoint/declared_ties.h"
#include "core/checkpoint/open.h"
#include "core/checkpoint/weights.h"
#include "core/checkpoint/zip_archive.h"
#include "core/config/config_json.h"
#include "core/format/model_layout.h"
#include "core/format/sha256.h"
#include "core/loading/module_kinds.h"
#include "core/models/descriptions.h"
#include "core/tensor/errors.h"

namespace torchd {
namespace {

StoredWeights AsOwnWeights(const StateSpec& spec, Contents dict) {
  StoredWeights weights{{.dict = std::move(dict)}, spec};
  weights.dict.metadata = {{"format", "pt"}};
  for (StoredTensor& tensor : weights.dict.tensors) {
    tensor.requires_grad = false;
    weights.fit.sources.emplace(tensor.name, tensor.name);
  }
  return weights;
}

// Parses a name such as "cpu" or "cuda:1", and checks that the device exists. "cuda" is "cuda:0".
absl::StatusOr<c10::Device> FindDevice(const std::string& name) {
  absl::StatusOr<c10::Device> device =
      CatchErrors([&]() -> absl::StatusOr<c10::Device> { return c10::Device(name); });
  // LibTorch keeps the index in one byte, and lets it wrap.
  if (!device.ok() || device->str() != name || device->is_meta()) {
    return InvalidArgument(Quote(name),
                           " is no device to run on; expected one such as cpu or cuda:0");
  }
  if (device->is_cpu()) return c10::Device(c10::kCPU);
  if (!device->has_index()) device->set_index(0);

  const std::string type = c10::DeviceTypeName(device->type());
  const std::string missing = absl::StrCat("there is no device ", Quote(name), ": ");
  if (!c10::impl::hasDeviceGuardImpl(device->type())) {
    return FailedPrecondition(missing, "this LibTorch was built without ", type,
                              "; build torchd against one that has it, or set `device: cpu`");
  }
  const int count = +c10::impl::getDeviceGuardImpl(device->type())->deviceCount();
  if (device->index() < count) return device;
  return FailedPrecondition(missing, "LibTorch sees ", count, " of type ", type,
                            ", numbered from 0");
}

}  // namespace

FitOptions FitOptionsOf(const ModelConfig& config, const Draft& draft) {
  FitOptions options = config.checkpoint;
  const FitOptions& asked = draft.asked;
  options.allow_non_finite |= asked.allow_non_finite;
  options.allow_narrowing |= asked.allow_narrowing;
  options.key_is_required = !asked.key.empty();
  if (options.key_is_required) options.key = asked.key;
  options.ignore = asked.ignore;
  options.partial = asked.partial;
  return options;
}

uint64_t UnpackedSize(const ByteSource& file) {
  // If the archive cannot be opened, loading it will say why.
  const auto archive = ZipArchive::Open(SharedBytes(SharedBytes(), &file));
  return std::max(file.size(), archive.ok() ? (*archive)->UnpackedSize().value_or(0) : 0);
}

absl::StatusOr<Manifest> VersionFiles::ReadManifest() const {
  ABSL_ASSIGN_OR_RETURN(Manifest manifest, store_.ReadManifest(model_));
  if (!std::exchange(manifest.is_format_1, false)) return manifest;
  for (const int64_t number : manifest.versions) {
    const absl::StatusOr<VersionRecord> record = ReadRecord(number);
    if (!record.ok() || record->digest() != manifest.seen.checkpoint) continue;
    manifest.taken = {.followed_path = manifest.followed.path, .time = record->created};
    for (const StoredFile& file : record->checkpoint)
      manifest.taken.digests[file.name] = file.sha256;
  }
  for (const int64_t number : std::views::reverse(manifest.activations)) {
    const absl::StatusOr<Draft> stored = DraftFrom(number);
    const absl::StatusOr<ModelConfig> config = stored.ok() ? OpenConfig(*stored) : stored.status();
    if (absl::IsDataLoss(config.status())) continue;
    ABSL_RETURN_IF_ERROR(config.status());
    AdoptRules(*config, {.gates = true, .auto_rollback = true, .source = true},
               stored->record.config, manifest.policy);
    break;
  }
  return manifest;
}

absl::StatusOr<Draft> VersionFiles::DraftFrom(int64_t number) const {
  if (number == 0) return Draft();
  ABSL_ASSIGN_OR_RETURN(VersionRecord record, ReadRecord(number));
  const absl::MutexLock lock(mutex_);
  if (origin_.module == record.module.sha256 &&
      (origin_.overrides_record || record.exported_from.empty()))
    record.exported_from = origin_.settings;
  return Draft{.record = std::move(record)};
}

void VersionFiles::SetModuleOrigin(ModuleOrigin origin) {
  const absl::MutexLock lock(mutex_);
  origin_ = std::move(origin);
}

VersionRecord VersionFiles::WithSha256(VersionRecord record, const Manifest& manifest,
                                       bool may_read) const {
  if (!record.digest().empty() || record.checkpoint.empty()) return record;
  StoredFile& file = record.checkpoint[0];
  if (const auto noted = manifest.digests.find(record.number); noted != manifest.digests.end()) {
    file.sha256 = noted->second;
  } else {
    file.sha256 = may_read ? stored_.WorkOutSha256(file).value_or("")
                           : stored_.KnownSha256(file).value_or("");
  }
  return record;
}

absl::StatusOr<SharedBytes> VersionFiles::Open(const Draft& draft, const StoredFile& file) const {
  ABSL_ASSIGN_OR_RETURN(SharedBytes bytes, stored_.Open(file, draft.blobs));
  ABSL_RETURN_IF_ERROR(ForEachChunk(*bytes, [](std::string_view) { return absl::OkStatus(); }));
  return bytes;
}

absl::StatusOr<ModelConfig> VersionFiles::OpenConfig(const Draft& draft) const {
  ABSL_ASSIGN_OR_RETURN(const auto file, Open(draft, draft.record.config));
  ABSL_ASSIGN_OR_RETURN(const std::string json, ReadAll(*file));
  return ParseModelConfig(json);
}

absl::StatusOr<LoadedModule> VersionFiles::OpenModule(const Draft& draft,
                                                      const std::string& device) const {
  ABSL_ASSIGN_OR_RETURN(const c10::Device found, FindDevice(device));
  ABSL_ASSIGN_OR_RETURN(const auto file, Open(draft, draft.record.module));
  ABSL_ASSIGN_OR_RETURN(const MemoryBudget::Reservation room, budget_.Reserve(UnpackedSize(*file)));
  absl::StatusOr<LoadedModule> loaded = LoadModule(draft.record.module_kind, *file, found);
  if (!loaded.ok()) return Annotate(loaded.status(), Printable(draft.record.module.name));
  return loaded;
}

absl::StatusOr<LoadedModule> VersionFiles::OpenModuleToRead(const Draft& draft) const {
  ABSL_ASSIGN_OR_RETURN(const ModelConfig config, OpenConfig(draft));
  // A package is compiled for one device, and loads on no other.
  return OpenModule(draft, draft.record.module_kind == kAotInductor ? config.device : "cpu");
}

absl::StatusOr<DescribedModule> VersionFiles::Described(const Draft& draft,
                                                        const VersionRecord& record) const {
  if (record.module_kind != kEager) return DescribedModule{.exported_from = record.exported_from};
  ABSL_ASSIGN_OR_RETURN(const auto file, Open(draft, record.module));
  ABSL_ASSIGN_OR_RETURN(std::string config, ReadAll(*file));
  return DescribedModule{.config = std::move(config)};
}

absl::Status VersionFiles::CheckComputation(const Draft& draft) const {
  if (draft.description.empty() && !draft.weights_from) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const DescribedModule own, Described(draft, draft.record));
  if (!draft.description.empty()) {
    ABSL_RETURN_IF_ERROR(CheckDescription(draft.description, own));
  }
  if (!draft.weights_from) return absl::OkStatus();
  // If the earlier module is damaged, the new module may be what mends the model.
  return CheckSameEncoder(own, Described(draft, *draft.weights_from).value_or(own));
}

std::shared_ptr<const OwnWeights> VersionFiles::FindOwnWeights(const VersionRecord& record) const {
  const absl::MutexLock lock(mutex_);
  return own_weights_.first == record.module.sha256 ? own_weights_.second : nullptr;
}

bool VersionFiles::KnowsOwnWeights(const VersionRecord& record) const {
  return FindOwnWeights(record) != nullptr;
}

absl::StatusOr<StoredWeights> VersionFiles::OpenOwnWeights(const Draft& draft,
                                                           const LoadedModule& loaded) const {
  const StateSpec& spec = loaded.module->state_spec();
  if (!spec.fixed_reason.empty())
    return FailedPrecondition("the module has no state dict: ", spec.fixed_reason);
  ABSL_ASSIGN_OR_RETURN(Contents dict, ContentsOf(loaded.own_weights));
  ABSL_ASSIGN_OR_RETURN(const SharedBytes file, stored_.Open(draft.record.module, draft.blobs));
  if (std::optional<OwnWeights> own = OwnWeights::Locate(dict, file)) {
    ABSL_ASSIGN_OR_RETURN(dict, own->In(file));
    const absl::MutexLock lock(mutex_);
    own_weights_ = {draft.record.module.sha256,
                    std::make_shared<const OwnWeights>(*std::move(own))};
  }
  return AsOwnWeights(spec, std::move(dict));
}

absl::StatusOr<Contents> VersionFiles::OpenAdapterDict(const Draft& draft) const {
  const std::vector<StoredFile>& files = draft.record.adapter;
  const auto file = std::ranges::find_if(
      files, [](const StoredFile& each) { return each.name != kAdapterConfig; });
  if (file == files.end())
    return InvalidArgument("there is an ", kAdapterConfig, ", but no ", kAdapterWeights[0]);
  NamedBytes named{file->name};
  ABSL_ASSIGN_OR_RETURN(named.bytes, stored_.Open(*file, draft.blobs));
  ABSL_ASSIGN_OR_RETURN(const Contents contents, OpenCheckpoint({&named, 1}));
  return DictAt(contents, "");
}

absl::StatusOr<Adapter> VersionFiles::OpenAdapter(const Draft& draft, const StateSpec& spec,
                                                  const FitOptions& options) const {
  const auto file = std::ranges::find(draft.record.adapter, kAdapterConfig, &StoredFile::name);
  if (file == draft.record.adapter.end()) return DataLoss("the adapter has no ", kAdapterConfig);
  if (file->size > kMaxDescribingFileSize)
    return InvalidArgument(kAdapterConfig, " is larger than the limit of ",
                           HumanBytes(kMaxDescribingFileSize));
  ABSL_ASSIGN_OR_RETURN(const SharedBytes bytes, stored_.Open(*file, draft.blobs));
  ABSL_ASSIGN_OR_RETURN(const std::string json, ReadAll(*bytes));
  const absl::StatusOr<LoraConfig> config = LoraConfig::Parse(json);
  ABSL_RETURN_IF_ERROR(Annotate(config.status(), kAdapterConfig));
  if (!draft.has_new_weights) {
    ABSL_RETURN_IF_ERROR(CheckComputation(draft));
  }
  ABSL_ASSIGN_OR_RETURN(const Contents dict, OpenAdapterDict(draft));
  ABSL_ASSIGN_OR_RETURN(const StateSpec tied, WithDeclaredTies(spec, options));
  return FitAdapter(*config, dict, tied, options);
}

absl::StatusOr<Contents> VersionFiles::Merged(const Draft& draft,
                                              const StoredWeights& stored) const {
  ABSL_ASSIGN_OR_RETURN(Contents fitted, Fitted(stored.spec, stored.fit, stored.dict));
  if (draft.record.adapter.empty()) return fitted;
  ABSL_ASSIGN_OR_RETURN(const ModelConfig config, OpenConfig(draft));
  FitOptions options = config.checkpoint;
  options.tied.clear();  // the spec has them
  options.allow_narrowing = true;
  ABSL_ASSIGN_OR_RETURN(const Adapter adapter, OpenAdapter(draft, stored.spec, options));
  ReplaceTensors(adapter.replaced, fitted);
  ABSL_RETURN_IF_ERROR(MergeUpdates(adapter.updates, fitted));
  return fitted;
}

absl::StatusOr<StoredWeights> VersionFiles::OpenWeights(const Draft& draft,
                                                        const Module* module) const {
  const VersionRecord& record = draft.record;
  if (const auto own = FindOwnWeights(record);
      own && module != nullptr && record.checkpoint.empty()) {
    ABSL_ASSIGN_OR_RETURN(const SharedBytes file, stored_.Open(record.module, draft.blobs));
    ABSL_ASSIGN_OR_RETURN(Contents dict, own->In(file));
    return AsOwnWeights(module->state_spec(), std::move(dict));
  }
  LoadedModule loaded;
  if (module == nullptr || record.checkpoint.empty()) {
    ABSL_ASSIGN_OR_RETURN(loaded, OpenModuleToRead(draft));
    if (record.checkpoint.empty()) return OpenOwnWeights(draft, loaded);
    module = loaded.module.get();
  }
  ABSL_ASSIGN_OR_RETURN(const ModelConfig config, OpenConfig(draft));
  ABSL_RETURN_IF_ERROR(CheckComputation(draft));
  std::vector<NamedBytes> files;
  for (const StoredFile& file : record.checkpoint) {
    ABSL_ASSIGN_OR_RETURN(files.emplace_back(NamedBytes{file.name}).bytes,
                          stored_.Open(file, draft.blobs));
  }
  ABSL_ASSIGN_OR_RETURN(const Contents contents, OpenCheckpoint(files));
  StoredWeights weights;
  weights.fit = record.fit;
  ABSL_ASSIGN_OR_RETURN(weights.spec, WithDeclaredTies(module->state_spec(), config.checkpoint));
  if (weights.fit.sources.empty()) {
    absl::StatusOr<Fit> fit = FitCheckpoint(weights.spec, contents, FitOptionsOf(config, draft));
    ABSL_RETURN_IF_ERROR(Annotate(fit.status(), Printable(files[0].name)));
    weights.fit = *std::move(fit);
  }
  ABSL_ASSIGN_OR_RETURN(weights.dict, DictFor(weights.spec, contents, weights.fit));
  return weights;
}

}  // namespace torchd
