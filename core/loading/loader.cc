#include "core/loading/loader.h"

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"

#include "core/base/text.h"
#include "core/checkpoint/declared_ties.h"
#include "core/checkpoint/weights.h"
#include "core/loading/module_kinds.h"
#include "core/module/script/served_script.h"
#include "core/version/padded.h"

namespace torchd {
namespace {

// Counts each tensor in the module's dtype, and tied tensors once.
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
  // Format 1 bound a package's values by their order, whatever names the config declared.
  for (Signature& signature : signatures) {
    for (ValueSpec& input : signature.inputs) input.call_path.clear();
    for (ValueSpec& output : signature.outputs) output.call_path.clear();
  }
  return Interface::Create(std::move(signatures), version.config);
}

absl::Status RefuseHazard(const Hazard& hazard, std::string_view key) {
  return InvalidArgument(hazard.reason, "; to serve it as it is, set `", key,
                         ": true` in the model's config");
}

// Masks hold infinities on purpose, so only a new infinity means that training has diverged.
bool WasFinite(const Version& before, const std::string& name) {
  const std::vector<TensorSpec>& tensors = before.module->state_spec().tensors;
  const auto found = std::ranges::find(tensors, name, &TensorSpec::name);
  return found != tensors.end() && !found->has_infinity &&
         std::ranges::count(before.record.infinite_tensors, name) == 0;
}

// Checks that a new module must pass before it runs. Stored versions are not checked again.
// Refuses a hazard that the version's config does not accept. If the version uses the module's own
// weights, also refuses NaN in them, and an infinity where `before`, which may be null, has none.
absl::Status VetModule(const Version& version, const FitOptions& asked, const Version* before) {
  const ModelConfig& config = version.config;
  for (const Hazard& hazard : version.module->hazards()) {
    if (hazard.kind == Hazard::Kind::kTrainMode && !config.allow_train_mode)
      return RefuseHazard(hazard, "allow_train_mode");
    if (hazard.kind == Hazard::Kind::kUncheckedInputs && !config.allow_unchecked_inputs)
      return RefuseHazard(hazard, "allow_unchecked_inputs");
  }
  if (!version.record.checkpoint.empty() || config.checkpoint.allow_non_finite ||
      asked.allow_non_finite)
    return absl::OkStatus();
  std::vector<std::string> diverged;
  if (version.module->state_spec().has_nan_in_code) diverged.emplace_back("a constant");
  for (const TensorSpec& tensor : version.module->state_spec().tensors) {
    if (tensor.has_diverged ||
        (tensor.has_infinity && before != nullptr && WasFinite(*before, tensor.name)))
      diverged.push_back(tensor.name);
  }
  if (diverged.empty()) return absl::OkStatus();
  return InvalidArgument(
      "the module's own weights have NaN, a negative variance or a new infinity in ",
      QuoteList(diverged),
      "; if that is intended, set checkpoint.allow_non_finite in the model's config");
}

// Checks the values of new weights, and notes in `record` what the weights hold.
absl::Status AcceptWeights(const StoredWeights& stored, const StateDict& weights,
                           const FitOptions& options, VersionRecord& record) {
  ABSL_RETURN_IF_ERROR(CheckFixedTensors(weights, stored.spec, options.optional));
  NonFiniteTensors found = FindNonFinite(weights);
  // At this point the record still lists the infinite tensors of the version that it is based on.
  const absl::Status finite = CheckFinite(found, stored.spec, record.infinite_tensors);
  if (!options.allow_non_finite) {
    ABSL_RETURN_IF_ERROR(finite);
  }
  record.fit = stored.fit;
  if (!finite.ok()) {
    std::vector<std::string> names = found.with_nan;
    names.insert(names.end(), found.with_infinity.begin(), found.with_infinity.end());
    names.insert(names.end(), found.negative_variances.begin(), found.negative_variances.end());
    record.fit.notes.push_back("allowed NaN or infinities in: " + QuoteList(names));
  }
  record.infinite_tensors = std::move(found.with_infinity);
  record.metadata = stored.dict.metadata;
  record.kinds.clear();
  for (const auto& [name, tensor] : weights) {
    if (const Kind kind = KindOf(tensor)) record.kinds[name] = kind.name();
  }
  return absl::OkStatus();
}

// Reserves the memory from the version's budget. With no budget, the caller has reserved it.
absl::StatusOr<StateDict> ReadWeights(const VersionFiles& files, const Draft& draft,
                                      Version& version) {
  ABSL_ASSIGN_OR_RETURN(const StoredWeights stored, files.OpenWeights(draft, version.module.get()));
  const FitOptions options = FitOptionsOf(version.config, draft);
  ABSL_ASSIGN_OR_RETURN(const KindHierarchy kinds, KindHierarchy::Create(version.config.kinds));
  MemoryBudget::Reservation room;
  if (version.budget != nullptr) {
    // If the size is unknown, reading will report what is wrong.
    ABSL_ASSIGN_OR_RETURN(room, version.budget->Reserve(BytesToRead(stored).value_or(0)));
  }
  absl::StatusOr<StateDict> weights = ReadFitted(stored.spec, stored.fit, stored.dict, &kinds);
  absl::Status status = weights.status();
  if (status.ok()) status = MergeDeclaredTies(version.module->state_spec(), options, *weights);
  if (status.ok() && draft.has_new_weights)
    status = AcceptWeights(stored, *weights, options, version.record);
  ABSL_RETURN_IF_ERROR(Annotate(status, Printable(draft.record.checkpoint[0].name)));
  return weights;
}

}  // namespace

absl::StatusOr<Version> LoadVersion(const VersionFiles& files, const Draft& draft,
                                    const Version* sibling) {
  const VersionRecord& record = draft.record;
  Version version{.model = files.model(), .record = record, .budget = &files.budget()};
  ABSL_ASSIGN_OR_RETURN(version.config, files.OpenConfig(draft));
  if (draft.has_new_weights) version.record.allows_non_finite = draft.asked.allow_non_finite;

  StateDict weights;
  if (sibling != nullptr && sibling->record.module.sha256 == record.module.sha256 &&
      sibling->config.device == version.config.device && !record.checkpoint.empty()) {
    version.module = sibling->module;
  } else {
    ABSL_ASSIGN_OR_RETURN(LoadedModule loaded, files.OpenModule(draft, version.config.device));
    version.module = std::move(loaded.module);
    if (record.checkpoint.empty()) weights = std::move(loaded.own_weights);
  }
  if (draft.has_new_module) {
    ABSL_RETURN_IF_ERROR(
        Annotate(VetModule(version, draft.asked, sibling), Printable(record.module.name)));
  }
  ABSL_ASSIGN_OR_RETURN(version.interface, InterfaceOf(version, draft));
  version.padding = PaddingOf(version.config, *version.module);

  if (!record.checkpoint.empty()) {
    ABSL_ASSIGN_OR_RETURN(weights, ReadWeights(files, draft, version));
  } else if (version.module->state_spec().needs_checkpoint) {
    return InvalidArgument(
        "the module has no weights of its own; put a model.safetensors beside its config.json");
  }
  ABSL_ASSIGN_OR_RETURN(version.prepared, version.module->Prepare(weights));
  return version;
}

absl::StatusOr<std::string> ExportVersion(const VersionFiles& files, const VersionRecord& record) {
  if (record.module_kind != kTorchScript) {
    return FailedPrecondition("only TorchScript can be exported, and version ", record.number,
                              " is ", Quote(record.module_kind),
                              "; `torchctl pull` downloads its weights");
  }
  const Draft stored{.record = record};
  ABSL_ASSIGN_OR_RETURN(const auto file, files.Open(stored, record.module));
  // The module, its new weights, and the file that is written, which grows by doubling.
  uint64_t bytes = 3 * UnpackedSize(*file);
  for (const StoredFile& part : record.checkpoint) bytes += 3 * part.size;
  ABSL_ASSIGN_OR_RETURN(const MemoryBudget::Reservation room, files.budget().Reserve(bytes));
  if (record.checkpoint.empty()) return ExportScriptModule(*file, nullptr);
  Version version{.record = record};
  ABSL_ASSIGN_OR_RETURN(version.config, files.OpenConfig(stored));
  {
    ABSL_ASSIGN_OR_RETURN(LoadedModule loaded, LoadScriptModule(*file, c10::kCPU));
    version.module = std::move(loaded.module);
  }
  ABSL_ASSIGN_OR_RETURN(const StateDict weights, ReadWeights(files, stored, version));
  return ExportScriptModule(*file, &weights);
}

}  // namespace torchd
