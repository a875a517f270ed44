// The changes to which stored versions answer, and are kept. swap.cc carries them out.
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

#include "core/base/text.h"
#include "core/rollout/activation.h"
#include "core/serving/model.h"

namespace torchd {
namespace {

constexpr absl::Duration kPruningRetryDelay = absl::Seconds(30);

}  // namespace

absl::StatusOr<ChangeResult> Model::Activate(int64_t number, const ChangeOptions& options) {
  return Change({.name = "activate", .arguments = absl::StrCat(number)}, options,
                [&](Plan& plan) -> absl::Status {
                  ABSL_RETURN_IF_ERROR(RequireVersions(plan.manifest));
                  ABSL_RETURN_IF_ERROR(CheckVersionExists(plan.manifest, number));
                  PushActivation(plan.manifest, number);
                  return absl::OkStatus();
                });
}

absl::StatusOr<ChangeResult> Model::Rollback(const ChangeOptions& options) {
  const auto roll_back = [&] {
    return Change({.name = "rollback", .is_urgent = true}, options,
                  [&](Plan& plan) { return PlanRollback(plan); });
  };
  absl::StatusOr<ChangeResult> result = roll_back();
  if (absl::IsResourceExhausted(result.status()) && !status()->manifest.warm.empty()) {
    const auto make_room = [](Plan& plan) {
      plan.manifest.warm.clear();
      return absl::OkStatus();
    };
    if (Change({.name = "evict", .is_swap = false, .is_urgent = true}, {}, make_room).ok())
      result = roll_back();
  }
  if (!absl::IsDataLoss(result.status())) return result;
  return absl::DataLossError(
      absl::StrCat(result.status().message(), "; `torchctl activate` can go to another version"));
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
  return Change({.name = "label", .is_swap = false, .arguments = absl::StrCat(number, " ", label)},
                options, [&](Plan& plan) -> absl::Status {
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
  return Change({.name = action,
                 .is_swap = false,
                 .arguments = absl::StrCat(share.version, " ", share.percent)},
                options, [&](Plan& plan) -> absl::Status {
                  ABSL_RETURN_IF_ERROR(RequireVersions(plan.manifest));
                  ABSL_RETURN_IF_ERROR(SetShare(plan.manifest, which, share));
                  plan.subject = (plan.manifest.*which).version;
                  return absl::OkStatus();
                });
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
