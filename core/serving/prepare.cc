// A swap's first step: everything that can fail, before anything is written.
#include <algorithm>
#include <utility>

#include "absl/log/absl_log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

#include "core/base/text.h"
#include "core/config/config_json.h"
#include "core/loading/gates.h"
#include "core/loading/warm_up.h"
#include "core/rollout/activation.h"
#include "core/serving/model.h"

namespace torchd {
namespace {

void NoteConfigChange(const Version& before, const Version& after,
                      std::vector<std::string>& notes) {
  if (before.record.config.sha256 == after.record.config.sha256) return;
  // The policy does not change with the version.
  const std::vector<std::string> rules = {"gates.*", "auto_rollback.*", "retention.*", "source.*"};
  std::vector<std::string> keys;
  for (const TextChange& change : DiffTexts(Settings(before.config), Settings(after.config))) {
    if (!MatchesAny(rules, change.key)) keys.push_back(change.key);
  }
  if (keys.empty()) return;
  notes.push_back(absl::StrCat("its config differs from version ", before.record.number,
                               "'s in: ", QuoteList(keys)));
}

}  // namespace

// Gives the version that the plan makes, or null.
absl::StatusOr<std::shared_ptr<Version>> Model::PrepareVersions(Plan& plan,
                                                                const ChangeOptions& options,
                                                                ModelStatus& next) const {
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<Version> created, PrepareDraft(plan, options));
  if (next.state == ModelState::kServing) {
    ABSL_RETURN_IF_ERROR(PrepareRouting(plan, created, next));
  }
  return created;
}

absl::Status Model::Check(const Version& version, const Version* current,
                          const Policy& policy) const {
  const Activity activity =
      loader_.crashes().Loading(name(), version.record, /*blames_module=*/false);
  ABSL_RETURN_IF_ERROR(CheckAnswers(version, current));
  if (policy.gates.sha256.empty()) return absl::OkStatus();
  if (policy.gates.sha256 == version.record.config.sha256)
    return CheckGates(version, version.config.gates);
  const absl::StatusOr<ModelConfig> config =
      loader_.OpenConfig(name(), {.record = {.config = policy.gates}});
  absl::Status passed = config.ok() ? CheckGates(version, config->gates) : config.status();
  if (passed.ok()) return passed;
  return {passed.code(),
          absl::StrCat(passed.message(),
                       "; the model's gates stay until a config states others, or `gates: []`")};
}

absl::StatusOr<std::shared_ptr<Version>> Model::Prepare(const Draft& draft,
                                                        const Version* current) const {
  ABSL_RETURN_IF_ERROR(loader_.crashes().CheckInnocent(name(), draft.record));
  const Activity activity = loader_.crashes().Loading(name(), draft.record, draft.has_new_module);
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<Version> version, loader_.Load(draft, traffic_, current));
  WarmUp(*version, current);
  if (current == nullptr || current->module != version->module ||
      current->config.declared != version->config.declared) {
    for (const std::string& warning : version->Warnings())
      ABSL_LOG(WARNING) << "model " << Quote(name()) << " version " << draft.record.number << ": "
                        << warning;
  }
  return version;
}

absl::StatusOr<std::shared_ptr<Version>> Model::PrepareStored(int64_t number,
                                                              const Version* current) const {
  absl::StatusOr<Draft> stored = DraftFrom(number);
  if (stored.ok()) stored->is_stored = true;
  absl::StatusOr<std::shared_ptr<Version>> version =
      stored.ok() ? Prepare(*stored, current) : stored.status();
  if (!version.ok()) return Annotate(version.status(), absl::StrCat("version ", number));
  return version;
}

// Null if the plan makes no version. Completes the draft's record.
absl::StatusOr<std::shared_ptr<Version>> Model::PrepareDraft(Plan& plan,
                                                             const ChangeOptions& options) const {
  if (!plan.draft) return nullptr;
  const std::shared_ptr<const ModelStatus> before = status();
  VersionRecord& record = plan.draft->record;
  if (!plan.reconfigures) {
    record.created = TimeAsText(absl::Now());
    record.message = options.message;
  }
  if (record.weights_time.empty()) record.weights_time = record.created;
  absl::StatusOr<std::shared_ptr<Version>> prepared = Prepare(*plan.draft, before->current());
  if (plan.draft->keeps_weights && IsRefusal(prepared.status())) {
    return absl::FailedPreconditionError(
        absl::StrCat(prepared.status().message(),
                     "; the changed module takes the weights that serve, as `source` has none that "
                     "are newer, so "
                     "to start afresh, also set `source: \"\"`"));
  }
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<Version> version, std::move(prepared));
  Policy& policy = plan.manifest.policy;
  AdoptRules(version->config, plan.draft->stated, record.config, policy);

  ABSL_RETURN_IF_ERROR(Check(*version, before->current(), policy));
  record = version->record;
  if (const auto applied = plan.manifest.folders.configs.find(record.number);
      applied != plan.manifest.folders.configs.end())
    applied->second.precision = record.precision;
  plan.notes.insert(plan.notes.end(), record.fit.notes.begin(), record.fit.notes.end());
  return version;
}

// Gives `next` the versions that will answer: the routed ones, then those that stay warm.
absl::Status Model::PrepareRouting(Plan& plan, const std::shared_ptr<Version>& created,
                                   ModelStatus& next) const {
  Manifest& manifest = plan.manifest;
  const std::shared_ptr<const ModelStatus> before = status();
  const Version* const current = before->current();
  const std::set<int64_t> was_routed = RoutedVersions(plan.base);
  const auto bring_in = [&](int64_t number) -> absl::Status {
    if (next.Resident(number) != nullptr) return absl::OkStatus();
    std::shared_ptr<Version> version =
        created != nullptr && created->record.number == number ? created : before->Resident(number);
    if (version == nullptr) {
      // The version that returns has not met these requests, and must not hang on one.
      if (plan.is_rollback) traffic_->recent.Clear();
      ABSL_ASSIGN_OR_RETURN(version,
                            PrepareStored(number, current != nullptr ? current : next.current()));
    }
    if (GainsTraffic(plan.base, manifest, number) && !plan.is_rollback && version != created &&
        current != nullptr && version.get() != current) {
      ABSL_RETURN_IF_ERROR(Check(*version, current, manifest.policy));
    }
    next.resident.push_back(std::move(version));
    return absl::OkStatus();
  };

  ABSL_RETURN_IF_ERROR(bring_in(manifest.current()));

  if (current != nullptr && !plan.reads_folder &&
      (!plan.draft || plan.draft->record.origin == "create"))
    NoteConfigChange(*current, *next.current(), plan.notes);
  for (const int64_t number : RoutedVersions(manifest)) {
    const absl::Status brought = bring_in(number);
    // One that is damaged must not block every other change.
    if (!brought.ok() && (!was_routed.contains(number) || number == plan.subject)) return brought;
    if (brought.ok()) continue;
    ABSL_LOG(WARNING) << ForModel(brought).message();
    if (is_shared()) next.lag = Lag{manifest.generation + 1, std::string(brought.message())};
  }
  UpdateWarm(manifest, current != nullptr ? current->record.number : 0,
             next.current()->config.keep_warm);
  std::erase_if(manifest.warm, [&](int64_t number) { return before->Resident(number) == nullptr; });
  for (const int64_t number : manifest.warm) ABSL_RETURN_IF_ERROR(bring_in(number));
  return absl::OkStatus();
}

// Notes which versions have yet to prove themselves, if the current one is new.
void Model::PrepareTrial(Plan& plan) const {
  Manifest& manifest = plan.manifest;
  const std::shared_ptr<const ModelStatus> before = status();
  if (manifest.current() == plan.base.current()) return;
  manifest.activated = plan.is_rollback ? "" : TimeAsText(absl::Now());
  // A trainer may replace every version before its period is over.
  const bool last_did_well = before->current() != nullptr &&
                             before->manifest.current() == plan.base.current() &&
                             before->resident[0]->trial.IsConvincing();
  std::erase_if(manifest.unproven, [&](int64_t number) {
    return std::ranges::count(manifest.activations, number) == 0 ||
           (number == plan.base.current() ? last_did_well : number == manifest.current());
  });
  if (manifest.policy.auto_rollback.enabled && !plan.is_rollback && manifest.rollback_target() != 0)
    manifest.unproven.push_back(manifest.current());
}

// Takes the expired versions out of `manifest`, and returns when to look again.
absl::Time Model::PrepareRemovals(Manifest& manifest) const {
  if (is_transient()) manifest.policy.retention = {.max_versions = 1};
  // A version whose record is damaged is at least as old as the next.
  const auto created = [&](int64_t number) {
    for (const int64_t other : manifest.versions) {
      if (other < number) continue;
      const absl::StatusOr<VersionRecord> record = loader_.store().ReadVersion(name(), other);
      if (record.ok()) return TimeIn(record->created);
      if (!absl::IsDataLoss(record.status())) break;
    }
    return absl::InfiniteFuture();
  };
  Expiry expiry = FindExpired(manifest, created, absl::Now());
  for (const int64_t number : expiry.expired) {
    if (pins_->StartRemoval(number)) {
      RemoveVersion(manifest, number);
    } else {
      expiry.next = absl::Now();
    }
  }
  return expiry.next;
}

}  // namespace torchd
