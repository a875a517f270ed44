// The changes to which stored versions answer, asked for or not. swap.cc carries them out.
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/log/absl_log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

#include "core/format/text.h"
#include "core/serving/activation.h"
#include "core/serving/model.h"
#include "core/serving/probes.h"

namespace torchd {
namespace {

// A flood of malformed requests must not keep a thread to itself, nor a core busy.
constexpr int kMaxRounds = 20;
constexpr absl::Duration kBetweenRounds = absl::Milliseconds(50);

constexpr absl::Duration kPruningRetryDelay = absl::Seconds(30);

// A suspect is guilty if `baseline` does better. It is malformed if both fail.
Trial::Findings Examine(const std::vector<Trial::Suspect>& suspects, const Version& baseline) {
  Trial::Findings findings;
  for (const auto& [probe, fault] : suspects) {
    const absl::StatusOr<Values> outputs = Try(baseline, *probe);
    if (!outputs.ok() && fault == Fault::kError) continue;
    const bool is_alike = outputs.ok() && static_cast<Fault>(FinitenessOf(*outputs)) >= fault;
    const bool is_asked_for =
        FinitenessOf(FromPlain(probe->inputs).value_or(Values())) != Finiteness::kFinite;
    if (is_asked_for && fault != Fault::kError) continue;
    ++(is_alike ? findings.innocent : findings.guilty);
  }
  return findings;
}

}  // namespace

absl::StatusOr<ChangeResult> Model::Activate(int64_t number, const ChangeOptions& options) {
  return Change({"activate"}, options, [&](Plan& plan) -> absl::Status {
    ABSL_RETURN_IF_ERROR(RequireVersions(plan.manifest));
    ABSL_RETURN_IF_ERROR(CheckVersionExists(plan.manifest, number));
    PushActivation(plan.manifest, number);
    return absl::OkStatus();
  });
}

absl::StatusOr<ChangeResult> Model::Rollback(const ChangeOptions& options) {
  return Change({"rollback"}, options, [&](Plan& plan) { return PlanRollback(plan); });
}

absl::StatusOr<ChangeResult> Model::Resume(const ChangeOptions& options) {
  return Change({"resume"}, options, [&](Plan& plan) -> absl::Status {
    ABSL_RETURN_IF_ERROR(RequireVersions(plan.manifest));
    PushActivation(plan.manifest, BaseFor(plan.manifest, /*automatic=*/true));
    return absl::OkStatus();
  });
}

absl::StatusOr<ChangeResult> Model::Label(const std::string& label, int64_t number,
                                          const ChangeOptions& options) {
  return Change({"label", /*is_swap=*/false}, options, [&](Plan& plan) -> absl::Status {
    ABSL_RETURN_IF_ERROR(RequireVersions(plan.manifest));
    plan.subject = number;
    return SetLabel(plan.manifest, label, number);
  });
}

absl::StatusOr<ChangeResult> Model::SetCanary(const Share& share, const ChangeOptions& options) {
  return ChangeShare("canary", &Manifest::canary, share, options);
}

absl::StatusOr<ChangeResult> Model::SetShadow(const Share& share, const ChangeOptions& options) {
  return ChangeShare("shadow", &Manifest::shadow, share, options);
}

absl::StatusOr<ChangeResult> Model::ChangeShare(std::string_view action, Share Manifest::* which,
                                                const Share& share, const ChangeOptions& options) {
  return Change({action, /*is_swap=*/false}, options, [&](Plan& plan) -> absl::Status {
    ABSL_RETURN_IF_ERROR(RequireVersions(plan.manifest));
    ABSL_RETURN_IF_ERROR(SetShare(plan.manifest, which, share));
    plan.subject = (plan.manifest.*which).version;
    return absl::OkStatus();
  });
}

void Model::Judge(Version& version) {
  const absl::Cleanup end = [&] { version.trial.EndJudging(); };
  const int64_t number = version.record.number;
  const std::shared_ptr<const ModelStatus> now = status();
  const bool is_canary = number == now->manifest.canary.version;
  const int64_t before = is_canary ? now->manifest.current() : now->manifest.rollback_target();
  if (!version.trial.active() || before == 0) return;
  absl::StatusOr<std::shared_ptr<Version>> baseline = now->Resident(before);
  if (*baseline == nullptr) baseline = PrepareStored(before, &version);
  if (!baseline.ok()) {
    ABSL_LOG(WARNING) << ForModel(baseline.status()).message() << "; so there is no auto-rollback";
    version.trial.Stop();
    return;
  }

  std::optional<std::string> verdict;
  for (int round = 0; round < kMaxRounds && !verdict; ++round) {
    if (round > 0) absl::SleepFor(kBetweenRounds);
    const std::optional<std::vector<Trial::Suspect>> suspects = version.trial.TakeSuspects();
    if (!suspects) return;
    verdict = version.trial.Conclude(Examine(*suspects, **baseline));
  }
  if (!verdict) return;
  bool acted = false;
  const auto withdraw = [&](Plan& plan) {
    const bool is_current = number == plan.manifest.current();
    acted = version.trial.active() && (is_current || number == plan.manifest.canary.version);
    if (!acted) return absl::OkStatus();  // something else came first
    plan.subject = number;
    plan.reason = absl::StrCat("withdrew version ", number, ", as ", *verdict);
    plan.manifest.canary = {};
    return is_current ? PlanRollback(plan) : absl::OkStatus();
  };
  if (Change({"auto-rollback"}, {}, withdraw).ok() && acted)
    traffic_->observer->OnAutomaticRollback();
}

bool Model::IsDueForPruning() {
  const absl::Time now = absl::Now();
  int64_t due = prune_at_;
  return due <= absl::ToUnixMillis(now) &&
         prune_at_.compare_exchange_strong(due, absl::ToUnixMillis(now + kPruningRetryDelay));
}

void Model::Prune() {
  // Every change applies the retention limits. A failure is logged.
  Change({"retention", /*is_swap=*/false}, {}, [](Plan&) {
    return absl::OkStatus();
  }).IgnoreError();
}

absl::Status Model::PlanRollback(Plan& plan) const {
  Manifest& manifest = plan.manifest;
  ABSL_RETURN_IF_ERROR(RequireVersions(manifest));
  const int64_t rolled_back = manifest.current();
  ABSL_RETURN_IF_ERROR(PopActivation(manifest));
  plan.is_rollback = true;
  for (const auto& [label, number] : manifest.labels) {
    if (number == rolled_back && number != manifest.current())
      plan.notes.push_back(
          absl::StrCat("the label ", Quote(label), " still names version ", number));
  }
  if (manifest.pending == 0) return absl::OkStatus();

  // The staged version was built on the one that is being rolled back, and resuming must not bring
  // any part of that one back.
  const auto parts = [&](int64_t number) -> absl::StatusOr<FolderDigests> {
    ABSL_ASSIGN_OR_RETURN(const VersionRecord record, loader_.store().ReadVersion(name(), number));
    return PartsOf(record);
  };
  ABSL_ASSIGN_OR_RETURN(const FolderDigests staged, parts(manifest.pending));
  ABSL_ASSIGN_OR_RETURN(const FolderDigests bad, parts(rolled_back));
  ABSL_ASSIGN_OR_RETURN(const FolderDigests good, parts(manifest.current()));
  const auto returns = [&](std::string FolderDigests::* part) {
    return staged.*part == bad.*part && staged.*part != good.*part;
  };
  if (returns(&FolderDigests::module) || returns(&FolderDigests::config) ||
      returns(&FolderDigests::checkpoint)) {
    plan.notes.push_back(absl::StrCat("version ", std::exchange(manifest.pending, 0),
                                      " is no longer staged, as it was built on version ",
                                      rolled_back));
    // The folder's config counts as new again.
    if (staged.config != bad.config) manifest.seen.config = "unapplied";
  }
  return absl::OkStatus();
}

}  // namespace torchd
