// The changes that follow a model's folder, and its coming and going. swap.cc carries them out.
#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

#include "core/base/text.h"
#include "core/config/config_json.h"
#include "core/loading/warm_up.h"
#include "core/rollout/activation.h"
#include "core/serving/model.h"

namespace torchd {
namespace {

FolderDigests PartsOf(const FolderContents& source) {
  return {source.module.sha256, source.config_digest, DigestOf(source.checkpoint)};
}

// The request that refused these files is not kept across a restart, so its verdict is. A config
// edit does not let the same module or weights in, unless it brings something to judge them by.
bool WasRefused(const Manifest& manifest, const FolderContents& source) {
  const FolderDigests parts = PartsOf(source);
  if (manifest.refusal.empty() || !source.config.samples.empty() ||
      ((!source.config.gates.empty() || !source.config.declared.inputs.empty()) &&
       parts.config != manifest.refused.config))
    return false;
  if (parts.module != manifest.refused.module || parts.checkpoint != manifest.refused.checkpoint)
    return false;
  return parts.config == manifest.refused.config || parts.module != manifest.seen.module ||
         (!source.checkpoint.empty() && parts.checkpoint != manifest.seen.checkpoint);
}

// Numbered folders seed a model in several commits, and only the last notes what it has seen.
// That one may never come, so a push ends the seeding too, and a later folder is no part of it.
bool HasBegunSeeding(const Manifest& manifest, const FolderContents& source) {
  const auto was_folder = [&](int64_t number) { return manifest.folders.taken.contains(number); };
  return manifest.seen.module.empty() && !source.numbered.empty() &&
         source.numbered[0].number < manifest.next_version &&
         std::ranges::all_of(manifest.versions, was_folder) &&
         std::ranges::any_of(
             source.numbered, [&](const auto& folder) { return IsStored(manifest, folder); });
}

}  // namespace

bool Model::IgnoresFolder(const Manifest& manifest, const absl::StatusOr<FolderContents>& source,
                          bool asked) const {
  if (is_shared() && manifest.current() != 0 &&
      !(source.ok() && HasBegunSeeding(manifest, *source)))
    return true;
  if (asked || is_transient()) return false;
  return !manifest.loaded || (manifest.deleted && (is_shared() || !source.ok() ||
                                                   source->module.sha256 == manifest.seen.module));
}

absl::Status Model::Sync(const absl::StatusOr<FolderContents>& source) {
  if (source.ok()) {
    NoteFolderDescription(*source);
    MendFrom(*source);
  }
  absl::Status restored = Restore();  // if it fails, the folder may be what mends it
  Taken taken;
  if (source.ok() && !source->numbered.empty()) {
    const Manifest manifest = status()->manifest;
    if (!IgnoresFolder(manifest, source) && !WasRefused(manifest, *source))
      taken = TakeFolders(*source, "folder", {});
  }
  absl::Status synced = taken.newest;
  bool tried = !synced.ok();
  const auto follow = [&](Plan& plan) -> absl::Status {
    if (IgnoresFolder(plan.manifest, source)) return absl::OkStatus();
    plan.reads_folder = true;
    ABSL_RETURN_IF_ERROR(source.status());
    if (WasRefused(plan.manifest, *source)) {
      return absl::FailedPreconditionError(
          absl::StrCat(plan.manifest.refusal, "; `torchctl load` tries again"));
    }
    tried = true;
    return PlanFromSource(&*source, nullptr, plan);
  };
  if (synced.ok()) synced = Change({"folder"}, {}, follow).status();
  if (!taken.problem.empty()) ReportProblem(taken.problem);
  // What kept it from going back to an intact version may pass.
  if (absl::IsDataLoss(synced) && !restored.ok()) return restored;
  if (!tried || is_transient() || !FailedOnRecentRequest(synced) ||
      status()->state != ModelState::kServing)
    return synced;
  const auto remember = [&](Plan& plan) {
    plan.manifest.refused = PartsOf(*source);
    plan.manifest.refusal = status()->problem;
    return absl::OkStatus();
  };
  Change({"refuse", /*is_swap=*/false}, {}, remember).IgnoreError();  // a failure is logged
  return synced;
}

absl::StatusOr<ChangeResult> Model::Load(const absl::StatusOr<FolderContents>* source,
                                         const ModelConfig* config, const ChangeOptions& options) {
  loader_.crashes().Forgive(name());
  if (source != nullptr && source->ok()) {
    NoteFolderDescription(**source);
    MendFrom(**source);
  }
  const bool has_folders = source != nullptr && source->ok() && !(*source)->numbered.empty() &&
                           !IgnoresFolder(status()->manifest, *source, /*asked=*/true);
  ChangeOptions remaining = options;
  Taken taken;
  if (has_folders) {
    const bool was_empty = status()->manifest.current() == 0;
    taken = TakeFolders(**source, "load", options);
    if (was_empty && options.if_current == 0) remaining.if_current.reset();
  }
  const auto load = [&](Plan& plan) {
    plan.manifest.loaded = true;
    if (source != nullptr && IgnoresFolder(plan.manifest, *source, /*asked=*/true))
      return PlanFromSource(nullptr, config, plan);
    // A config that came with the call may be what fails, and that is not the folder's problem.
    plan.reads_folder = source != nullptr && (config == nullptr || plan.manifest.current() == 0);
    if (source != nullptr && !source->ok()) return source->status();
    if (!taken.problem.empty()) plan.notes.push_back(taken.problem);
    return PlanFromSource(source != nullptr ? &**source : nullptr, config, plan);
  };
  absl::StatusOr<ChangeResult> result =
      taken.newest.ok()
          ? Change({.name = "load", .arguments = config != nullptr ? ToJson(*config) : ""},
                   remaining, load)
          : taken.newest;
  if (!taken.problem.empty()) ReportProblem(taken.problem);
  return result;
}

absl::StatusOr<ChangeResult> Model::Unload(const ChangeOptions& options) {
  return Change({.name = "unload", .is_urgent = true}, options, [](Plan& plan) {
    plan.manifest.loaded = false;
    plan.manifest.warm.clear();
    return absl::OkStatus();
  });
}

absl::StatusOr<ChangeResult> Model::Delete(const std::optional<std::string>& folder_module,
                                           const ChangeOptions& options) {
  return Change({.name = "delete", .is_swap = false, .is_urgent = true}, options, [&](Plan& plan) {
    if (status()->state == ModelState::kAbsent) return status()->WhyNotServing();
    const Manifest& old = plan.manifest;
    plan.manifest = Manifest{.generation = old.generation,
                             .next_version = old.next_version,
                             .deleted = true,
                             .seen = folder_module == "" ? FolderDigests() : old.seen,
                             .recent_requests = old.recent_requests,
                             .folders = {.taken = old.folders.taken, .gaps = old.folders.gaps}};
    if (folder_module) plan.manifest.seen.module = *folder_module;
    return absl::OkStatus();
  });
}

absl::Status Model::ForgetFolder() {
  if (is_transient() && status()->state != ModelState::kAbsent)
    return Delete("", {.message = "its folder is gone"}).status();
  if (is_shared() || !status()->manifest.deleted || status()->manifest.seen == FolderDigests())
    return absl::OkStatus();
  const auto forget = [](Plan& plan) {
    if (plan.manifest.deleted) plan.manifest.seen = {};
    return absl::OkStatus();
  };
  return Change({"folder", /*is_swap=*/false}, {}, forget).status();
}

// Copying a finished run can make one of its checkpoints look like the next run's, by its time.
bool Model::OffersEarlierVersion(const FolderContents& source, const Manifest& manifest) const {
  if (source.followed_path.empty() || Printable(source.follows.path) != manifest.followed.pattern ||
      !IsEarlier(Printable(source.followed_path), manifest.followed.path))
    return false;
  return std::ranges::any_of(manifest.versions, [&](int64_t number) {
    const absl::StatusOr<VersionRecord> record = loader_.store().ReadVersion(name(), number);
    return record.ok() && PartsOf(*record).checkpoint == DigestOf(source.checkpoint);
  });
}

absl::Status Model::PlanFromSource(const FolderContents* source, const ModelConfig* config,
                                   Plan& plan) const {
  Manifest& manifest = plan.manifest;
  if (source == nullptr && manifest.current() == 0)
    return absl::NotFoundError("it has no folder and no versions");
  const bool automatic = config == nullptr;
  if (std::exchange(manifest.deleted, false)) manifest.seen = {};
  const bool is_numbered = source != nullptr && !source->numbered.empty();
  if (source != nullptr) {
    manifest.refused = {};
    manifest.refusal.clear();
  }
  if (is_transient()) {
    // Nobody could resume, and what serves must be what a restart would serve. Not so for a source,
    // whose checkpoint is as good as gone while it is being written anew.
    EndHold(manifest);
    if (source != nullptr && !is_numbered && source->follows.path.empty()) {
      manifest.seen = {.config = "unapplied"};  // as no torchd.yaml has an empty digest
      manifest.followed = {};
    }
  }
  if (is_numbered) {
    ABSL_RETURN_IF_ERROR(FollowFolders(*source, /*takes_config=*/automatic, plan));
    if (automatic) return absl::OkStatus();
  }
  ABSL_ASSIGN_OR_RETURN(Draft draft, DraftFrom(BaseFor(manifest, automatic)));
  const VersionRecord base = draft.record;
  if (source != nullptr && !is_numbered) {
    manifest.folders.offered.clear();
    manifest.folders.followed.clear();
    FolderContents offered = *source;
    if (OffersEarlierVersion(offered, manifest))
      offered.checkpoint[0].modified = absl::InfinitePast();
    ABSL_RETURN_IF_ERROR(ApplyChangedParts(offered, manifest, loader_.store(), draft));
  }
  if (config != nullptr) {
    ABSL_RETURN_IF_ERROR(ApplyConfig(*config, loader_.store(), draft));
  }
  if (PartsOf(draft.record) == PartsOf(base)) {
    // No version is needed, but the config may state a rule that the model has since lost or
    // gained.
    const ModelConfig* stating = config != nullptr || source == nullptr ? config : &source->config;
    if (stating != nullptr) AdoptRules(*stating, draft.stated, base.config, manifest.policy);
    return absl::OkStatus();
  }
  ABSL_RETURN_IF_ERROR(RefitIfNeeded(base, draft));
  draft.record.origin = automatic ? "folder" : "load";
  draft.record.number = AddVersion(manifest, automatic ? Arrival::kAutomatic : Arrival::kCurrent);
  if (source != nullptr && draft.has_new_weights && manifest.followed.path == source->followed_path)
    plan.reason = manifest.followed.path.empty() ? "" : "took " + Quote(manifest.followed.path);
  plan.draft = std::move(draft);
  return absl::OkStatus();
}

// A version keeps its base's fit, unless the config now chooses other tensors.
absl::Status Model::RefitIfNeeded(const VersionRecord& base, Draft& draft) const {
  if (draft.record.fit.sources.empty() || draft.record.config.sha256 == base.config.sha256)
    return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const ModelConfig before, loader_.OpenConfig(name(), {.record = base}));
  ABSL_ASSIGN_OR_RETURN(const ModelConfig after, loader_.OpenConfig(name(), draft));
  if (before.checkpoint.key != after.checkpoint.key ||
      before.checkpoint.rename != after.checkpoint.rename) {
    draft.record.fit = {};
    draft.has_new_weights = true;
  }
  return absl::OkStatus();
}

}  // namespace torchd
