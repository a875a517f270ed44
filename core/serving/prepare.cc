// A swap's first step: everything that can fail, before anything is written.
#include <algorithm>
#include <utility>

#include "absl/log/absl_log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

#include "core/format/text.h"
#include "core/serving/activation.h"
#include "core/serving/gates.h"
#include "core/serving/model.h"
#include "core/serving/warm_up.h"

namespace torchd {
namespace {

// A version that was stored before the config had gates must pass today's.
absl::Status CheckStored(const Version& version, const Version& current) {
  const bool inherits =
      version.config.gates.empty() && version.record.module.sha256 == current.record.module.sha256;
  ABSL_RETURN_IF_ERROR(CheckAnswers(version, &current));
  return CheckGates(version, (inherits ? current : version).config.gates);
}

}  // namespace

absl::StatusOr<std::shared_ptr<Version>> Model::Prepare(const Draft& draft,
                                                        const Version* current) const {
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<Version> version, loader_.Load(draft, traffic_, current));
  WarmUp(*version, current);
  if (current == nullptr || current->module != version->module) {
    for (const std::string& warning : version->Warnings())
      ABSL_LOG(WARNING) << "model " << Quote(name()) << " version " << draft.record.number << ": "
                        << warning;
  }
  return version;
}

absl::StatusOr<std::shared_ptr<Version>> Model::PrepareStored(int64_t number,
                                                              const Version* current) const {
  ABSL_ASSIGN_OR_RETURN(const Draft stored, DraftFrom(number));
  absl::StatusOr<std::shared_ptr<Version>> version = Prepare(stored, current);
  if (!version.ok()) return Annotate(version.status(), absl::StrCat("version ", number));
  return version;
}

// Null if the plan makes no version. Completes the draft's record.
absl::StatusOr<std::shared_ptr<Version>> Model::PrepareDraft(Plan& plan,
                                                             const std::string& message) const {
  if (!plan.draft) return nullptr;
  const std::shared_ptr<const ModelStatus> before = status();
  VersionRecord& record = plan.draft->record;
  record.created = TimeAsText(absl::Now());
  record.message = message;
  if (record.weights_time.empty()) record.weights_time = record.created;
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<Version> version, Prepare(*plan.draft, before->current()));
  ABSL_RETURN_IF_ERROR(CheckAnswers(*version, before->current()));
  ABSL_RETURN_IF_ERROR(CheckGates(*version, version->config.gates));
  record = version->record;
  plan.notes.insert(plan.notes.end(), record.fit.notes.begin(), record.fit.notes.end());
  return version;
}

// Gives `next` the versions that will answer: the routed ones, then those that stay warm.
absl::Status Model::PrepareRouting(Plan& plan, const std::shared_ptr<Version>& created,
                                   ModelStatus& next) const {
  Manifest& manifest = plan.manifest;
  const std::shared_ptr<const ModelStatus> before = status();
  const Version* const current = before->current();
  const std::set<int64_t> was_routed = RoutedVersions(before->manifest);
  const auto bring_in = [&](int64_t number) -> absl::Status {
    if (next.Resident(number) != nullptr) return absl::OkStatus();
    std::shared_ptr<Version> version =
        created != nullptr && created->record.number == number ? created : before->Resident(number);
    if (version == nullptr) {
      ABSL_ASSIGN_OR_RETURN(version,
                            PrepareStored(number, current != nullptr ? current : next.current()));
    }
    const bool gains_traffic =
        number == manifest.current() ||
        (TakesTraffic(manifest, number) && !TakesTraffic(before->manifest, number));
    if (gains_traffic && !plan.is_rollback && version != created && current != nullptr &&
        version.get() != current) {
      ABSL_RETURN_IF_ERROR(CheckStored(*version, *current));
    }
    next.resident.push_back(std::move(version));
    return absl::OkStatus();
  };

  ABSL_RETURN_IF_ERROR(bring_in(manifest.current()));
  for (const int64_t number : RoutedVersions(manifest)) {
    const absl::Status brought = bring_in(number);
    // One that is damaged must not block every other change.
    if (!brought.ok() && (!was_routed.contains(number) || number == plan.subject)) return brought;
    if (!brought.ok()) ABSL_LOG(WARNING) << ForModel(brought).message();
  }
  UpdateWarm(manifest, current != nullptr ? current->record.number : 0,
             next.current()->config.keep_warm);
  std::erase_if(manifest.warm, [&](int64_t number) { return before->Resident(number) == nullptr; });
  for (const int64_t number : manifest.warm) ABSL_RETURN_IF_ERROR(bring_in(number));
  return absl::OkStatus();
}

// Takes the expired versions out of `manifest`, and returns when to look again.
absl::Time Model::PrepareRemovals(const RetentionConfig& config, Manifest& manifest) const {
  const auto created = [&](int64_t number) {
    return TimeIn(loader_.store().ReadVersion(name(), number).value_or(VersionRecord()).created);
  };
  Expiry expiry = FindExpired(manifest, config, created, absl::Now());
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
