// What each of a model's changes wants to be true afterwards. swap.cc makes it so.
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

#include "core/serving/activation.h"
#include "core/serving/model.h"

namespace torchd {
namespace {

FolderDigests PartsOf(const VersionRecord& record) {
  return {record.module.sha256, record.config.sha256, record.digest()};
}

FolderDigests PartsOf(const ModelSource& source) {
  return {source.module.sha256, source.config_digest,
          source.checkpoint ? source.checkpoint->sha256 : ""};
}

// The request that refused these files is not kept across a restart, so its verdict is. A config
// edit does not let the same module or weights in, unless it brings samples to judge them by.
bool WasRefused(const Manifest& manifest, const ModelSource& source) {
  if (manifest.refusal.empty() || !source.config.samples.empty()) return false;
  const FolderDigests parts = PartsOf(source);
  if (parts.module != manifest.refused.module || parts.checkpoint != manifest.refused.checkpoint)
    return false;
  return parts.config == manifest.refused.config || parts.module != manifest.seen.module ||
         (source.checkpoint && parts.checkpoint != manifest.seen.checkpoint);
}

// While the model is held, automatic changes pile up on those that were staged before.
int64_t BaseFor(const Manifest& manifest, bool automatic) {
  return automatic && manifest.pending != 0 ? manifest.pending : manifest.current();
}

}  // namespace

absl::Status Model::Sync(const absl::StatusOr<ModelSource>& source) {
  bool tried = false;
  absl::Status synced = Change("folder", {}, [&](Plan& plan) -> absl::Status {
                          if (!plan.manifest.loaded) return absl::OkStatus();
                          plan.reads_folder = true;
                          ABSL_RETURN_IF_ERROR(source.status());
                          if (WasRefused(plan.manifest, *source)) {
                            return absl::FailedPreconditionError(absl::StrCat(
                                plan.manifest.refusal, "; `torchctl load` tries again"));
                          }
                          tried = true;
                          return PlanFromSource(&*source, nullptr, plan);
                        }).status();
  if (!tried || !absl::IsFailedPrecondition(synced) || status()->state != ModelState::kServing)
    return synced;
  const auto remember = [&](Plan& plan) {
    plan.manifest.refused = PartsOf(*source);
    plan.manifest.refusal = status()->problem;
    return absl::OkStatus();
  };
  Change("refuse", {}, remember).IgnoreError();  // a failure is logged
  return synced;
}

absl::StatusOr<ChangeResult> Model::Load(const absl::StatusOr<ModelSource>* source,
                                         const ModelConfig* config, const ChangeOptions& options) {
  return Change("load", options, [&](Plan& plan) {
    plan.manifest.loaded = true;
    // A config that came with the call may be what fails, and that is not the folder's problem.
    plan.reads_folder = source != nullptr && (config == nullptr || plan.manifest.current() == 0);
    if (source != nullptr && !source->ok()) return source->status();
    return PlanFromSource(source != nullptr ? &**source : nullptr, config, plan);
  });
}

absl::StatusOr<ChangeResult> Model::Unload(const ChangeOptions& options) {
  return Change("unload", options, [](Plan& plan) {
    plan.manifest.loaded = false;
    plan.manifest.warm.clear();
    return absl::OkStatus();
  });
}

absl::StatusOr<ChangeResult> Model::Push(std::unique_ptr<StagedBlob> checkpoint, bool automatic,
                                         const ChangeOptions& options) {
  return Change("push", options, [&](Plan& plan) -> absl::Status {
    ABSL_RETURN_IF_ERROR(RequireVersions(plan.manifest));
    ABSL_ASSIGN_OR_RETURN(Draft draft, DraftFrom(BaseFor(plan.manifest, automatic)));
    ABSL_RETURN_IF_ERROR(CarryStagedConfig(draft, plan));
    ApplyCheckpoint(std::move(checkpoint), draft);
    draft.record.origin = "push";
    draft.record.number = AddVersion(plan.manifest, automatic);
    plan.draft = std::move(draft);
    return absl::OkStatus();
  });
}

absl::StatusOr<ChangeResult> Model::Activate(int64_t number, const ChangeOptions& options) {
  return Change("activate", options, [&](Plan& plan) -> absl::Status {
    ABSL_RETURN_IF_ERROR(RequireVersions(plan.manifest));
    ABSL_RETURN_IF_ERROR(CheckVersionExists(plan.manifest, number));
    PushActivation(plan.manifest, number);
    return absl::OkStatus();
  });
}

absl::StatusOr<ChangeResult> Model::Rollback(const ChangeOptions& options) {
  return Change("rollback", options, [&](Plan& plan) -> absl::Status {
    ABSL_RETURN_IF_ERROR(RequireVersions(plan.manifest));
    const int64_t rolled_back = plan.manifest.current();
    ABSL_RETURN_IF_ERROR(PopActivation(plan.manifest));
    plan.check_answers = false;
    return DropStaleStaged(rolled_back, plan);
  });
}

absl::StatusOr<ChangeResult> Model::Resume(const ChangeOptions& options) {
  return Change("resume", options, [&](Plan& plan) -> absl::Status {
    ABSL_RETURN_IF_ERROR(RequireVersions(plan.manifest));
    PushActivation(plan.manifest, BaseFor(plan.manifest, /*automatic=*/true));
    return absl::OkStatus();
  });
}

absl::Status Model::RequireVersions(const Manifest& manifest) const {
  return manifest.loaded && manifest.current() != 0 ? absl::OkStatus() : status()->WhyNotServing();
}

absl::StatusOr<Draft> Model::DraftFrom(int64_t base) const {
  if (base == 0) return Draft();
  ABSL_ASSIGN_OR_RETURN(VersionRecord record, loader_.store().ReadVersion(name(), base));
  return Draft{.record = std::move(record)};
}

absl::Status Model::PlanFromSource(const ModelSource* source, const ModelConfig* config,
                                   Plan& plan) const {
  Manifest& manifest = plan.manifest;
  if (source == nullptr && manifest.current() == 0)
    return absl::NotFoundError("it has no folder and no versions");
  const bool automatic = config == nullptr;
  ABSL_ASSIGN_OR_RETURN(Draft draft, DraftFrom(BaseFor(manifest, automatic)));
  const FolderDigests base = PartsOf(draft.record);
  if (source != nullptr) {
    ABSL_RETURN_IF_ERROR(ApplyChangedParts(*source, manifest.seen, loader_.store(), draft));
    manifest.refused = {};
    manifest.refusal.clear();
  }
  if (config != nullptr) {
    ABSL_RETURN_IF_ERROR(ApplyConfig(*config, loader_.store(), draft));
  }
  if (PartsOf(draft.record) == base) return absl::OkStatus();
  draft.record.origin = automatic ? "folder" : "load";
  draft.record.number = AddVersion(manifest, automatic);
  plan.draft = std::move(draft);
  return absl::OkStatus();
}

// A push ends the hold, and the folder's config would otherwise never be applied.
absl::Status Model::CarryStagedConfig(Draft& draft, Plan& plan) const {
  if (plan.manifest.pending == 0) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const VersionRecord staged,
                        loader_.store().ReadVersion(name(), plan.manifest.pending));
  if (staged.module.sha256 != draft.record.module.sha256) {
    plan.notes.push_back(absl::StrCat("did not use the changed module in version ", staged.number,
                                      "; `activate` does"));
  } else if (staged.config.sha256 != draft.record.config.sha256) {
    draft.record.config = staged.config;
    plan.notes.push_back(
        absl::StrCat("took the changed config from staged version ", staged.number));
  }
  return absl::OkStatus();
}

// The staged version was built on the one that is being rolled back, and resuming must not bring
// any part of that one back.
absl::Status Model::DropStaleStaged(int64_t rolled_back, Plan& plan) const {
  Manifest& manifest = plan.manifest;
  if (manifest.pending == 0) return absl::OkStatus();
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
