#include "server/repository/folder_plan.h"

#include <utility>

#include "absl/strings/match.h"

#include "core/base/text.h"
#include "core/loading/module_kinds.h"
#include "core/models/sentence_steps.h"
#include "core/rollout/routing.h"
#include "server/repository/folder_assets.h"
#include "server/source/progress.h"
#include "server/triton/numbered_versions.h"

namespace torchd {
namespace {

// Gives the draft's new module the weights of the version `before`.
void KeepWeights(const VersionRecord& before, const FolderContents& contents, Draft& draft) {
  draft.record.checkpoint = before.checkpoint;
  draft.record.adapter = before.adapter;
  draft.record.base = before.base;
  draft.record.assets = before.assets;
  draft.has_new_adapter = !before.adapter.empty();
  draft.record.weights_time = before.weights_time;
  draft.record.infinite_tensors = before.infinite_tensors;
  draft.has_new_weights = true;  // new to this module, so they have to be fitted and checked
  draft.advice =
      "the changed module takes the weights that serve, as `source` has none that are newer, so to "
      "start afresh, also set `source: \"\"`";
  // The weights' own folder, if it is still there, says best what they were trained for.
  if (DigestOf(contents.checkpoint) == before.digest())
    draft.description = contents.checkpoint_description;
  if (draft.description.empty() && !contents.is_asked_for) draft.weights_from = before;
}

// Lays the changed parts over `draft`, and notes in the manifest that they have been seen.
absl::Status ApplyChangedParts(const FolderContents& contents, Plan& plan, Draft& draft) {
  Drafter drafter(plan.files, plan.manifest, draft);
  FolderDigests& seen = plan.manifest.seen;
  bool takes_weights = NoteCheckpoint(contents, plan.files, plan.manifest) ||
                       HasLateAssets(contents, plan.manifest, draft.record);
  if (contents.module.sha256 != seen.module) {
    const VersionRecord before = draft.record;
    ABSL_RETURN_IF_ERROR(drafter.ApplyModule(contents));
    seen.module = contents.module.sha256;
    // A changed module brings the folder's weights with it, but not while the model follows a
    // trainer: a module that is exported again may hold untrained weights.
    const bool follows = !contents.follows.path.empty() && !plan.manifest.followed.path.empty();
    // Format 1 left truncate_dim out of the stored module, so this folder has not really changed.
    const bool is_upgrade = before.precision.name.empty() && contents.module_kind == kEager &&
                            absl::StrContains(contents.checkpoint_description, kSentenceWidthKey);
    if (follows && before.checkpoint.empty() && !before.adapter.empty() && !contents.is_asked_for) {
      return FailedPrecondition(
          "the module has changed, and its own weights are the base of the adapter "
          "from `source`; if they are still the right base, run `torchctl load`");
    }
    takes_weights = takes_weights || before.checkpoint.empty() || (!follows && !is_upgrade);
    if (!takes_weights) KeepWeights(before, contents, draft);
  }
  if (takes_weights) {
    seen.checkpoint = DigestOf(contents.checkpoint);
    ABSL_RETURN_IF_ERROR(drafter.ApplyWeights(contents));
  }
  ABSL_RETURN_IF_ERROR(ApplyChangedAssets(contents, takes_weights, plan, draft));
  if (contents.config_digest != seen.config || draft.record.config.sha256.empty()) {
    ABSL_RETURN_IF_ERROR(drafter.ApplyConfig(contents.config));
    seen.config = contents.config_digest;
  }
  // A manifest from format 1 has no `writes`. Adding them would convert the store as soon as the
  // daemon starts, so they are added only along with another change.
  if (!contents.taken.digests.empty() &&
      (!plan.base.taken.writes.empty() || plan.manifest != plan.base))
    plan.manifest.taken = contents.taken;
  return absl::OkStatus();
}

// A version keeps the fit of its base, unless its config now chooses other tensors.
absl::Status RefitIfNeeded(const VersionFiles& files, const VersionRecord& base, Draft& draft) {
  if (draft.record.fit.sources.empty() || draft.record.config.sha256 == base.config.sha256)
    return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const ModelConfig before, files.OpenConfig({.record = base}));
  ABSL_ASSIGN_OR_RETURN(const ModelConfig after, files.OpenConfig(draft));
  if (before.checkpoint.key != after.checkpoint.key ||
      before.checkpoint.rename != after.checkpoint.rename) {
    draft.record.fit = {};
    draft.has_new_weights = true;
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status PlanFromFolder(const FolderContents* contents, const ModelConfig* config,
                            FolderRole role, Plan& plan) {
  Manifest& manifest = plan.manifest;
  if (contents == nullptr && manifest.current() == 0)
    return NotFound("it has no folder and no versions");
  const bool automatic = config == nullptr;
  if (std::exchange(manifest.deleted, false)) manifest.seen = {};
  if (contents != nullptr) {
    manifest.refused = {};
    manifest.refusal.clear();
  }
  const bool is_numbered = contents != nullptr && !contents->numbered.empty();
  if (is_numbered) {
    ABSL_RETURN_IF_ERROR(PlanNumberedRouting(*contents, /*takes_config=*/automatic, plan));
    if (automatic) return absl::OkStatus();
  }

  ABSL_ASSIGN_OR_RETURN(Draft draft, plan.files.DraftFrom(BaseFor(manifest, automatic)));
  const VersionRecord base = draft.record;
  if (contents != nullptr && !is_numbered) {
    // A mirror serves what a restart would, so every part counts as changed. That does not apply to
    // a model with a source, whose checkpoint looks deleted while it is being rewritten.
    if (role == FolderRole::kMirror && contents->follows.path.empty()) {
      manifest.seen = {.config = kUnappliedConfig};
      manifest.followed = {};
    }
    manifest.folders.offered.clear();
    manifest.folders.promoted.clear();
    ABSL_RETURN_IF_ERROR(ApplyChangedParts(*contents, plan, draft));
  }
  if (config != nullptr) {
    ABSL_RETURN_IF_ERROR(Drafter(plan.files, manifest, draft).ApplyConfig(*config));
  }
  if (PartsOf(draft.record) == PartsOf(base)) {
    // No version is needed, but the config may state a rule that the policy does not have.
    const ModelConfig* stating =
        config != nullptr || contents == nullptr ? config : &contents->config;
    if (stating != nullptr) AdoptRules(*stating, draft.stated, base.config, manifest.policy);
    return absl::OkStatus();
  }

  ABSL_RETURN_IF_ERROR(RefitIfNeeded(plan.files, base, draft));
  draft.record.origin = automatic ? "folder" : "load";
  draft.record.number = AddVersion(manifest, automatic ? Arrival::kAutomatic : Arrival::kCurrent);
  if (contents != nullptr && draft.has_new_weights && !manifest.followed.path.empty() &&
      manifest.followed.path == contents->followed_path)
    plan.reason = "took " + Quote(manifest.followed.path);
  plan.draft = std::move(draft);
  return absl::OkStatus();
}

}  // namespace torchd
