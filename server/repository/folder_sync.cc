#include "server/repository/folder_sync.h"

#include <map>

#include "absl/log/absl_log.h"

#include "core/base/text.h"
#include "core/config/config_json.h"
#include "core/loading/warm_up.h"
#include "core/models/descriptions.h"
#include "core/serving/planners.h"
#include "server/repository/folder_assets.h"
#include "server/repository/folder_plan.h"
#include "server/triton/numbered_versions.h"

namespace torchd {
namespace {

// How long after a new module its own config.json may still arrive.
constexpr absl::Duration kConfigDelay = absl::Minutes(1);

FolderDigests DigestsOf(const FolderContents& contents) {
  return {contents.module.sha256, contents.config_digest, DigestOf(contents.checkpoint),
          AssetDigestsOf(contents)};
}

// Whether these files were refused because they failed on a recent request. A restart forgets that
// request, so the manifest keeps the verdict. A config edit does not let the same module or weights
// in, unless it brings inputs to judge them by.
bool WasRefused(const Manifest& manifest, const FolderContents& contents) {
  const FolderDigests parts = DigestsOf(contents);
  const ModelConfig& config = contents.config;
  if (manifest.refusal.empty() || !config.samples.empty() ||
      ((!config.gates.empty() || !config.declared.inputs.empty()) &&
       parts.config != manifest.refused.config))
    return false;
  if (parts.module != manifest.refused.module || parts.checkpoint != manifest.refused.checkpoint ||
      parts.assets != manifest.refused.assets.value_or(*parts.assets))
    return false;
  return parts.config == manifest.refused.config || parts.module != manifest.seen.module ||
         (!contents.checkpoint.empty() && parts.checkpoint != manifest.seen.checkpoint);
}

}  // namespace

bool FolderSync::Ignores(const Manifest& manifest, const Contents& contents, bool asked) const {
  const bool only_seeds = role_ == FolderRole::kSeed;
  if (only_seeds && manifest.current() != 0 &&
      !(contents.ok() && IsPartlySeeded(*contents, manifest)))
    return true;
  if (asked || role_ == FolderRole::kMirror) return false;
  const bool revives =
      !only_seeds && contents.ok() && contents->module.sha256 != manifest.seen.module;
  return !manifest.loaded || (manifest.deleted && !revives);
}

absl::Status FolderSync::Sync(const Contents& contents) {
  if (contents.ok()) Examine(*contents);
  absl::Status restored = model_.Restore();  // if this fails, the folder may mend the model
  NumberedOutcome numbered;
  if (contents.ok() && !contents->numbered.empty()) {
    const Manifest manifest = model_.status()->manifest;
    if (!Ignores(manifest, contents) && !WasRefused(manifest, *contents))
      numbered = TakeNumberedFolders(*contents, /*asked=*/false, {});
  }

  const auto sync = [&](Plan& plan) -> absl::Status {
    if (Ignores(plan.manifest, contents)) return absl::OkStatus();
    plan.sets_problem = true;
    ABSL_RETURN_IF_ERROR(contents.status());
    if (WasRefused(plan.manifest, *contents))
      return FailedPrecondition(plan.manifest.refusal, "; `torchctl load` tries again");
    return PlanFromFolder(&*contents, nullptr, role_, plan);
  };
  absl::Status synced = numbered.newest;
  if (synced.ok()) synced = model_.Commit({.action = "folder", .plan = sync}).status();
  if (!numbered.problem.empty()) model_.committer().ReportProblem(numbered.problem);
  // Restore may have failed to reach an intact version for a transient reason, so report that.
  if (absl::IsDataLoss(synced) && !restored.ok()) return restored;

  if (contents.ok() && kFailedOnRecentRequest.IsOn(synced) && role_ != FolderRole::kMirror &&
      model_.status()->state == ModelState::kServing) {
    const auto remember = [&](Plan& plan) {
      plan.manifest.refused = DigestsOf(*contents);
      plan.manifest.refusal = plan.serving->problem;
      return absl::OkStatus();
    };
    // Commit logs a failure.
    model_.Commit({.action = "refuse", .plan = remember, .is_swap = false}).IgnoreError();
  }
  return synced;
}

absl::StatusOr<ChangeResult> FolderSync::Load(const Contents* contents, const ModelConfig* config,
                                              const ChangeOptions& options) {
  const bool is_readable = contents != nullptr && contents->ok();
  if (is_readable) Examine(**contents);
  ChangeOptions remaining = options;
  NumberedOutcome numbered;
  if (is_readable && !(*contents)->numbered.empty() &&
      !Ignores(model_.status()->manifest, *contents, /*asked=*/true)) {
    const bool was_empty = model_.status()->manifest.current() == 0;
    numbered = TakeNumberedFolders(**contents, /*asked=*/true, options);
    if (was_empty && options.if_current == 0) remaining.if_current.reset();
  }

  const auto load = [&](Plan& plan) -> absl::Status {
    plan.manifest.loaded = true;
    if (contents == nullptr || Ignores(plan.manifest, *contents, /*asked=*/true))
      return PlanFromFolder(nullptr, config, role_, plan);
    // If the call's own config is what fails, that is not the folder's problem.
    plan.sets_problem = config == nullptr || plan.manifest.current() == 0;
    ABSL_RETURN_IF_ERROR(contents->status());
    if (!numbered.problem.empty()) plan.notes.push_back(numbered.problem);
    return PlanFromFolder(&**contents, config, role_, plan);
  };
  const Change change{
      .action = "load", .plan = load, .arguments = config != nullptr ? ToJson(*config) : ""};
  absl::StatusOr<ChangeResult> result =
      numbered.newest.ok() ? model_.Commit(change, remaining) : numbered.newest;
  if (!numbered.problem.empty()) model_.committer().ReportProblem(numbered.problem);
  return result;
}

absl::StatusOr<ChangeResult> FolderSync::Delete(const std::optional<std::string>& module,
                                                const ChangeOptions& options) const {
  Change change = changes::Delete();
  change.plan = [&module, delete_model = change.plan](Plan& plan) {
    if (module == "") plan.manifest.seen = {};
    if (module) plan.manifest.seen.module = *module;
    return delete_model(plan);
  };
  return model_.Commit(change, options);
}

absl::Status FolderSync::ForgetFolder() const {
  if (role_ == FolderRole::kMirror && model_.status()->state != ModelState::kAbsent)
    return Delete("", {.message = "its folder is gone"}).status();
  if (const Manifest manifest = model_.status()->manifest;
      role_ == FolderRole::kSeed || !manifest.deleted || manifest.seen == FolderDigests())
    return absl::OkStatus();
  const auto forget = [](Plan& plan) {
    if (plan.manifest.deleted) plan.manifest.seen = {};
    return absl::OkStatus();
  };
  return model_.Commit({.action = "folder", .plan = forget, .is_swap = false}).status();
}

// Uses the folder for what needs no new version: to learn what its module was exported from, and to
// replace stored files that are damaged.
void FolderSync::Examine(const FolderContents& contents) {
  // A config.json that changes beside the same module usually describes other weights, which must
  // then be refused. So it is taken as the module's origin only in the cases below.
  const std::map<std::string, std::string> settings = SettingsIn(contents.module_description);
  const absl::Time now = model_.traffic().clock->TimeNow();
  if (origin_.module != contents.module.sha256) {
    // A new module may be lying beside the old module's config.json, with its own still to come.
    const bool is_inherited = !settings.empty() && settings == origin_.settings;
    origin_ = {contents.module.sha256, settings};
    origin_open_until_ = is_inherited ? now + kConfigDelay : absl::InfinitePast();
  }
  const bool replaces = (contents.is_asked_for && contents.module_is_newer) ||
                        (now < origin_open_until_ && settings != origin_.settings);
  if (!settings.empty() && (replaces || origin_.settings.empty())) {
    origin_.settings = settings;
    origin_.overrides_record |= replaces;
  }
  model_.files().SetModuleOrigin(origin_);

  if (model_.committer().Repair(contents) && model_.Restore().ok())
    ABSL_LOG(WARNING) << "model " << Quote(model_.name())
                      << ": mended the store from the model's folder";
}

FolderSync::NumberedOutcome FolderSync::TakeNumberedFolders(const FolderContents& contents,
                                                            bool asked,
                                                            const ChangeOptions& options) {
  NumberedOutcome outcome;
  const ChangeOptions step{.if_current = options.if_current,
                           .message = options.message,
                           .author = options.author,
                           .abandoned = options.abandoned};
  for (const NumberedModule& folder : contents.numbered) {
    if (IsUpToDate(contents, folder, model_.status()->manifest)) continue;
    const auto take = [&](Plan& plan) {
      // Another member may have seeded the model meanwhile.
      if (role_ == FolderRole::kSeed && Ignores(plan.manifest, contents, asked))
        return absl::OkStatus();
      plan.manifest.loaded |= asked;
      return PlanNumberedVersion(contents, folder, role_, plan);
    };
    const absl::Status result =
        model_.Commit({.action = asked ? "load" : "folder", .plan = take}, step).status();
    if (result.ok()) continue;
    if (&folder == contents.numbered.data()) outcome.newest = result;
    if (absl::IsAborted(result) || absl::IsCancelled(result)) return {.newest = result};
    if (outcome.problem.empty()) outcome.problem = model_.status()->problem;
  }
  return outcome;
}

}  // namespace torchd
