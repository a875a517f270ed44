#include "core/loading/loader.h"

#include <algorithm>
#include <utility>

#include "core/adapter/merge.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/checkpoint/declared_ties.h"
#include "core/checkpoint/weights.h"
#include "core/loading/base_weights.h"
#include "core/loading/optimization.h"
#include "core/loading/tasks.h"
#include "core/loading/terms.h"
#include "core/loading/vetting.h"
#include "core/tensor/errors.h"
#include "core/version/padded.h"

namespace torchd {
namespace {

absl::StatusOr<Interface> InterfaceOf(const Version& version, const Draft& draft) {
  std::vector<Signature> signatures = version.module->signatures();
  absl::StatusOr<Interface> interface = Interface::Create(signatures, *version.config);
  if (interface.ok() || !draft.is_stored || !draft.record.precision.name.empty()) return interface;
  // Format 1 bound a package's values by their order, whatever names the config declared.
  for (Signature& signature : signatures) {
    for (ValueSpec& input : signature.inputs) input.call_path.clear();
    for (ValueSpec& output : signature.outputs) output.call_path.clear();
  }
  return Interface::Create(std::move(signatures), *version.config);
}

class Loader {
 public:
  Loader(const VersionFiles& files, const Draft& draft, const Version* sibling,
         const RecentProbes& recent, Prober& prober, Version& version)
      : files_(files),
        draft_(draft),
        sibling_(sibling),
        recent_(recent),
        prober_(prober),
        version_(version) {}

  absl::Status Load() {
    version_.model = files_.model();
    version_.record = draft_.record;
    if (draft_.has_new_weights || draft_.has_new_adapter)
      version_.record.allows_non_finite = draft_.asked.allow_non_finite;
    ABSL_RETURN_IF_ERROR(OpenConfig());
    ABSL_RETURN_IF_ERROR(OpenModule());
    ABSL_ASSIGN_OR_RETURN(version_.interface, InterfaceOf(version_, draft_));
    version_.padding = PaddingOf(*version_.config, *version_.module);
    ABSL_RETURN_IF_ERROR(OpenAdapter());
    const bool is_prepared = SharePrepared();
    if (!is_prepared || draft_.merge_check != MergeCheck::kNone) {
      ABSL_ASSIGN_OR_RETURN(BaseWeights weights,
                            OpenBaseWeights(files_, draft_, version_, std::move(loaded_)));
      ABSL_RETURN_IF_ERROR(VetAdapterBase(draft_, adapter_.updates, weights.fitted, options_));
      if (!is_prepared) {
        ABSL_RETURN_IF_ERROR(LoadWeights(weights));
        // Requests share a batch only if their versions share this.
        if (!version_.has_adapter_in_weights && HasWeightsOfSibling() && HasPrecisionOfSibling() &&
            version_.prepared->packed_layers() == sibling_->prepared->packed_layers())
          version_.prepared = sibling_->prepared;
      }
    }
    if (is_prepared) {
      ABSL_RETURN_IF_ERROR(LoadTasks(files_, draft_, sibling_, prober_, version_));
    }
    if (draft_.has_new_adapter) NoteAdapter();
    ABSL_ASSIGN_OR_RETURN(version_.terms, ReadTerms(adapter_.updates, version_));
    return absl::OkStatus();
  }

 private:
  absl::Status OpenConfig() {
    if (sibling_ != nullptr && sibling_->record.config == draft_.record.config) {
      version_.config = sibling_->config;
    } else {
      ABSL_ASSIGN_OR_RETURN(ModelConfig config, files_.OpenConfig(draft_));
      version_.config = std::make_shared<const ModelConfig>(std::move(config));
    }
    options_ = FitOptionsOf(*version_.config, draft_);
    return absl::OkStatus();
  }

  absl::Status OpenModule() {
    const VersionRecord& record = draft_.record;
    const ModelConfig& config = *version_.config;
    if (sibling_ != nullptr && sibling_->record.module.sha256 == record.module.sha256 &&
        sibling_->config->device == config.device &&
        (!record.checkpoint.empty() || files_.KnowsOwnWeights(record) ||
         (!record.adapter.empty() && HaveSameBase(sibling_->record, record)))) {
      version_.module = sibling_->module;
      if (sibling_->config->kinds == config.kinds) version_.memo = sibling_->memo;
    } else {
      ABSL_ASSIGN_OR_RETURN(loaded_, files_.OpenModule(draft_, config.device));
      version_.module = loaded_.module;
      if (!record.checkpoint.empty()) loaded_ = {};
    }
    if (version_.memo == nullptr) version_.memo = std::make_shared<Memo>();
    if (!draft_.has_new_module) return absl::OkStatus();
    return Annotate(VetModule(version_, draft_.asked, sibling_), Printable(record.module.name));
  }

  absl::Status OpenAdapter() {
    if (draft_.record.adapter.empty()) return absl::OkStatus();
    FitOptions options = options_;
    options.allow_narrowing |= !draft_.has_new_adapter;  // its push may have allowed that
    ABSL_ASSIGN_OR_RETURN(adapter_,
                          files_.OpenAdapter(draft_, version_.module->state_spec(), options));
    return draft_.has_new_adapter && !options.allow_non_finite ? CheckFinite(adapter_)
                                                               : absl::OkStatus();
  }

  // Whether the version differs from its sibling only in low-rank terms, and perhaps in precision.
  bool HasWeightsOfSibling() const {
    return sibling_ != nullptr && sibling_->module == version_.module &&
           !sibling_->has_adapter_in_weights && !draft_.has_new_weights &&
           HaveSameBase(sibling_->record, draft_.record) && adapter_.replaced.empty() &&
           std::ranges::all_of(adapter_.updates, FitsBeside(*sibling_->prepared));
  }

  bool HasPrecisionOfSibling() const {
    const PrecisionChoice& own = version_.record.precision;
    const PrecisionChoice& other = sibling_->record.precision;
    return own.name == other.name && own.had_bf16 == other.had_bf16 &&
           own.wide_layers == other.wide_layers;
  }

  // Returns true if the version needs no weights of its own.
  bool SharePrepared() {
    if (!HasWeightsOfSibling() || (sibling_->awaits_request && !recent_.Get().empty()))
      return false;
    if (draft_.is_stored) {
      if (!HasPrecisionOfSibling()) return false;
    } else {
      const PrecisionChoice& precision = sibling_->record.precision;
      const bool is_judged =
          !precision.name.empty() && sibling_->record.adapter == draft_.record.adapter;
      if (version_.config->precision != Precision::kFp32 && !is_judged) return false;
      version_.record.precision = precision;
      if (precision.name.empty()) version_.record.precision.name = Name(Precision::kFp32);
    }
    version_.narrow_layers = sibling_->narrow_layers;
    version_.awaits_request = sibling_->awaits_request;
    version_.facts = sibling_->facts;
    version_.blueprint = sibling_->blueprint;
    version_.why_no_blueprint = sibling_->why_no_blueprint;
    version_.prepared = sibling_->prepared;
    version_.optimization = version_.record.precision.accuracy.empty()
                                ? sibling_->optimization
                                : DescribeNarrowForm(version_, version_.record.precision);
    return true;
  }

  // Leaves in `adapter_` the updates that were not merged into the weights.
  absl::Status LoadWeights(BaseWeights& weights) {
    ReplaceTensors(adapter_.replaced, weights.fitted);
    version_.has_adapter_in_weights = !adapter_.replaced.empty();
    const bool shares_form = sibling_ != nullptr && sibling_->memo == version_.memo &&
                             sibling_->config == version_.config;
    if (shares_form) version_.why_no_blueprint = sibling_->why_no_blueprint;
    ABSL_RETURN_IF_ERROR(
        Prepare(weights, shares_form ? sibling_->blueprint : nullptr, draft_.has_new_weights));

    std::vector<LowRankUpdate>& updates = adapter_.updates;
    while (true) {
      const auto misfits = std::ranges::stable_partition(updates, FitsBeside(*version_.prepared));
      if (misfits.empty()) return absl::OkStatus();
      ABSL_RETURN_IF_ERROR(MergeUpdates(misfits, weights.fitted));
      updates.erase(misfits.begin(), misfits.end());
      version_.has_adapter_in_weights = true;
      ABSL_RETURN_IF_ERROR(Prepare(weights, version_.blueprint, /*vets=*/false));
    }
  }

  // Sets the version's prepared module. `proven`, which may be null, is a form that has passed its
  // checks with other weights.
  absl::Status Prepare(BaseWeights& weights, std::shared_ptr<const Blueprint> proven, bool vets) {
    const std::vector<StoredFile>& files = draft_.record.checkpoint;
    const auto in_file = [&](const absl::Status& status) {
      return files.empty() || absl::IsResourceExhausted(status)
                 ? status
                 : Annotate(status, Printable(files[0].name));
    };
    if (draft_.has_new_weights || draft_.has_new_adapter) {
      ABSL_RETURN_IF_ERROR(
          in_file(CheckFixedTensors(weights.fitted, weights.stored.spec, options_.optional)));
    }
    WeightReader reader(version_.module->layout(), weights.TakeSources(),
                        version_.interface.kinds(), *version_.memo);
    const bool is_optimized = proven != nullptr && Refill(version_, proven, reader);
    if (!is_optimized) {
      ABSL_ASSIGN_OR_RETURN(const MemoryBudget::Reservation room,
                            version_.budget->Reserve(reader.BytesToLoad()));
      absl::StatusOr<std::unique_ptr<PreparedModule>> plain = version_.module->Prepare(reader);
      ABSL_RETURN_IF_ERROR(in_file(plain.status()));
      version_.prepared = *std::move(plain);
      version_.blueprint = std::move(proven);
      version_.narrow_layers = 0;
    }

    auto facts = CatchErrors([&] { return reader.Finish(); });
    ABSL_RETURN_IF_ERROR(in_file(facts.status()));
    version_.facts =
        std::make_shared<const std::vector<std::shared_ptr<const PartFacts>>>(*std::move(facts));
    if (vets) {
      NonFiniteTensors found;
      for (const std::shared_ptr<const PartFacts>& part : *version_.facts)
        found.Add(part->non_finite);
      ABSL_RETURN_IF_ERROR(
          in_file(VetWeights(weights.stored, std::move(found), options_, version_.record)));
    }

    // The optimiser is checked on samples, which may be texts or images.
    if (!std::exchange(has_tasks_, true)) {
      ABSL_RETURN_IF_ERROR(LoadTasks(files_, draft_, sibling_, prober_, version_));
    }
    if (draft_.is_stored)
      return is_optimized ? absl::OkStatus()
                          : OptimizeAsRecorded(version_, reader, recent_, prober_);
    if (!is_optimized)
      return OptimizeAndRecord(version_, reader, adapter_.updates, recent_, prober_);
    version_.record.precision = {std::string(Name(Precision::kFp32))};
    return absl::OkStatus();
  }

  void NoteAdapter() {
    std::vector<std::string>& notes = version_.record.fit.notes;
    if (!draft_.has_new_weights) notes.clear();  // they were about the base
    notes.insert(notes.end(), adapter_.notes.begin(), adapter_.notes.end());
  }

  const VersionFiles& files_;
  const Draft& draft_;
  const Version* const sibling_;
  const RecentProbes& recent_;
  Prober& prober_;
  Version& version_;

  FitOptions options_;
  LoadedModule loaded_;  // set only if its own weights are the version's
  Adapter adapter_;
  bool has_tasks_ = false;
};

}  // namespace

bool HaveSameBase(const VersionRecord& a, const VersionRecord& b) {
  return a.module.sha256 == b.module.sha256 && a.config == b.config &&
         a.checkpoint == b.checkpoint && a.fit.key == b.fit.key && a.fit.sources == b.fit.sources;
}

absl::Status LoadVersion(const VersionFiles& files, const Draft& draft, const Version* sibling,
                         const RecentProbes& recent, Prober& prober, Version& version) {
  return Loader(files, draft, sibling, recent, prober, version).Load();
}

}  // namespace torchd
