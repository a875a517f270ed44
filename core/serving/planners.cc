#include "core/serving/planners.h"

#include <string_view>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/checkpoint/partial.h"
#include "core/format/safetensors_file.h"
#include "core/rollout/routing.h"

namespace torchd {
namespace {

std::string PushArguments(const PushOptions& push) {
  const FitOptions& fit = push.fit;
  return absl::StrJoin(std::tuple(push.automatic, push.stage, absl::StrJoin(push.labels, "\t"),
                                  push.base, fit.partial, fit.key, absl::StrJoin(fit.ignore, "\t"),
                                  fit.allow_narrowing, fit.allow_non_finite, push.description),
                       "\n");
}

// Gives the plan's draft its number, its place in the routing and its labels.
absl::Status AddDraft(const PushOptions& push, std::string_view origin, Plan& plan) {
  VersionRecord& record = plan.draft->record;
  if (push.base != 0 && !push.fit.partial && record.base == 0)
    return InvalidArgument("only a partial push, or an adapter by itself, has a base version");
  record.origin = origin;
  record.number = AddVersion(plan.manifest, push.stage       ? Arrival::kStaged
                                            : push.automatic ? Arrival::kAutomatic
                                                             : Arrival::kCurrent);
  if (plan.manifest.pending == record.number && !push.labels.empty()) {
    plan.notes.emplace_back("moved no label, as the model is held");
    return absl::OkStatus();
  }
  for (const std::string& label : push.labels)
    ABSL_RETURN_IF_ERROR(SetLabel(plan.manifest, label, record.number));
  return absl::OkStatus();
}

// A config edit that a hold has staged would be lost when a push ends the hold, so the pushed
// version takes that config.
absl::Status CarryStagedConfig(Plan& plan) {
  if (plan.manifest.pending == 0) return absl::OkStatus();
  VersionRecord& record = plan.draft->record;
  ABSL_ASSIGN_OR_RETURN(const VersionRecord staged, plan.files.ReadRecord(plan.manifest.pending));
  if (staged.module.sha256 != record.module.sha256) {
    plan.notes.push_back(absl::StrCat("did not use the changed module in version ", staged.number,
                                      "; `activate` does"));
  } else if (staged.config.sha256 != record.config.sha256) {
    record.config = staged.config;
    plan.notes.push_back(
        absl::StrCat("took the changed config from staged version ", staged.number));
  }
  return absl::OkStatus();
}

// A push builds only on the weights of its base, so the base must have the draft's module.
absl::StatusOr<Draft> OpenBase(int64_t base, const Plan& plan) {
  ABSL_RETURN_IF_ERROR(CheckVersionExists(plan.manifest, base));
  ABSL_ASSIGN_OR_RETURN(Draft stored, plan.files.DraftFrom(base));
  if (stored.record.module.sha256 == plan.draft->record.module.sha256) return stored;
  return FailedPrecondition("version ", base,
                            " cannot be the base, as it has another module than the current one");
}

// Fills the gaps in the draft's partial checkpoint with the tensors of version `base`.
absl::Status MergeOver(int64_t base, Plan& plan) {
  Draft& draft = *plan.draft;
  ABSL_ASSIGN_OR_RETURN(const Draft stored, OpenBase(base, plan));
  if (!draft.record.adapter.empty()) return InvalidArgument("an adapter cannot be a partial push");
  if (!stored.record.adapter.empty()) {
    return FailedPrecondition("version ", base,
                              " has an adapter, so a partial push cannot build on it; "
                              "--base names another version");
  }
  const Module* module = plan.serving->ModuleOf(draft.record);
  ABSL_ASSIGN_OR_RETURN(const StoredWeights update, plan.files.OpenWeights(draft, module));
  ABSL_ASSIGN_OR_RETURN(const StoredWeights old, plan.files.OpenWeights(stored, module));
  FittedDict merged = Merge(update.spec, old, update);
  ModelFile file{.name = "model.safetensors"};
  ABSL_ASSIGN_OR_RETURN(file.bytes, WriteSafetensors(std::move(merged.dict)));
  Drafter drafter = plan.drafter();
  drafter.ShareWith(base);
  ABSL_RETURN_IF_ERROR(drafter.ApplyCheckpoint({&file, 1}, draft.description));
  draft.record.infinite_tensors = stored.record.infinite_tensors;
  draft.record.assets = stored.record.assets;
  draft.record.fit = std::move(merged.fit);
  draft.record.fit.notes.push_back(absl::StrCat("updated ", update.fit.sources.size(), " of the ",
                                                draft.record.fit.sources.size(),
                                                " tensors of version ", base));
  return absl::OkStatus();
}

// The version that a hold staged was built on the version `rolled_back`. If it inherited a module,
// config or weights that the rollback is leaving behind, resuming must not bring those back.
absl::Status UnstageIfBuiltOn(int64_t rolled_back, Plan& plan) {
  Manifest& manifest = plan.manifest;
  const auto parts = [&](int64_t number) -> absl::StatusOr<FolderDigests> {
    ABSL_ASSIGN_OR_RETURN(const VersionRecord record, plan.files.ReadRecord(number));
    return PartsOf(record);
  };
  ABSL_ASSIGN_OR_RETURN(const FolderDigests staged, parts(manifest.pending));
  ABSL_ASSIGN_OR_RETURN(const FolderDigests bad, parts(rolled_back));
  ABSL_ASSIGN_OR_RETURN(const FolderDigests good, parts(manifest.current()));
  const auto inherits = [&](auto part) {
    return staged.*part == bad.*part && staged.*part != good.*part;
  };
  if (inherits(&FolderDigests::module) || inherits(&FolderDigests::config) ||
      inherits(&FolderDigests::checkpoint) || inherits(&FolderDigests::assets)) {
    plan.notes.push_back(absl::StrCat("version ", std::exchange(manifest.pending, 0),
                                      " is no longer staged, as it was built on version ",
                                      rolled_back));
    if (staged.config != bad.config) manifest.seen.config = kUnappliedConfig;
  }
  return absl::OkStatus();
}

Change ShareChange(std::string_view action, Share Manifest::* which, const Share& share) {
  const auto planner = [=](Plan& plan) -> absl::Status {
    ABSL_RETURN_IF_ERROR(plan.RequireVersions());
    ABSL_RETURN_IF_ERROR(SetShare(plan.manifest, which, share));
    plan.subject = (plan.manifest.*which).version;
    return absl::OkStatus();
  };
  return {.action = action,
          .plan = planner,
          .is_swap = false,
          .arguments = absl::StrCat(share.version, " ", share.percent)};
}

}  // namespace

namespace changes {

Change Push(std::span<const ModelFile> checkpoint, const PushOptions& push) {
  const auto planner = [checkpoint, &push](Plan& plan) -> absl::Status {
    ABSL_RETURN_IF_ERROR(plan.RequireVersions());
    const int64_t base = BaseFor(plan.manifest, push.automatic);
    ABSL_ASSIGN_OR_RETURN(plan.draft, plan.files.DraftFrom(base));
    if (push.base != 0 && !push.fit.partial) {
      ABSL_ASSIGN_OR_RETURN(Draft other, OpenBase(push.base, plan));
      other.record.config = plan.draft->record.config;
      plan.draft = std::move(other);
    }
    plan.draft->asked = push.fit;

    ABSL_RETURN_IF_ERROR(CarryStagedConfig(plan));
    ABSL_RETURN_IF_ERROR(plan.drafter().ApplyCheckpoint(checkpoint, push.description));
    if (push.fit.partial) {
      ABSL_RETURN_IF_ERROR(MergeOver(push.base != 0 ? push.base : base, plan));
    } else if (plan.draft->has_new_weights && !plan.draft->has_new_module) {
      plan.draft->head_start = push.head_start;
    }
    ABSL_RETURN_IF_ERROR(plan.drafter().ApplyAssets(push.assets));
    return AddDraft(push, "push", plan);
  };
  return {.action = "push",
          .plan = planner,
          .upload = DigestOf(checkpoint),
          .arguments = PushArguments(push) + DigestOf(push.assets)};
}

Change Create(const VersionParts& parts, const PushOptions& push) {
  const auto planner = [&parts, &push](Plan& plan) -> absl::Status {
    if (push.fit.partial)
      return InvalidArgument("a push with a module of its own cannot be partial");
    if (push.stage && plan.manifest.current() == 0)
      return FailedPrecondition("a model's first version cannot be staged");
    if (!plan.manifest.loaded) return plan.serving->WhyNotServing();
    plan.manifest.deleted = false;
    plan.draft = Draft{.asked = push.fit};
    ABSL_RETURN_IF_ERROR(plan.drafter().ApplyAllParts(parts));
    return AddDraft(push, "create", plan);
  };
  return {.action = "create",
          .plan = planner,
          .upload = parts.module.sha256 + DigestOf(parts.checkpoint),
          .arguments = PushArguments(push) + parts.config_digest + DigestOf(parts.assets)};
}

Change Activate(int64_t number) {
  const auto planner = [number](Plan& plan) -> absl::Status {
    ABSL_RETURN_IF_ERROR(plan.RequireVersions());
    ABSL_RETURN_IF_ERROR(CheckVersionExists(plan.manifest, number));
    PushActivation(plan.manifest, number);
    return absl::OkStatus();
  };
  return {.action = "activate", .plan = planner, .arguments = absl::StrCat(number)};
}

Change Rollback() {
  const auto planner = [](Plan& plan) -> absl::Status {
    Manifest& manifest = plan.manifest;
    ABSL_RETURN_IF_ERROR(plan.RequireVersions());
    const int64_t rolled_back = manifest.current();
    ABSL_RETURN_IF_ERROR(PopActivation(manifest));
    plan.is_rollback = true;
    for (const auto& [label, number] : manifest.labels) {
      if (number == rolled_back && number != manifest.current())
        plan.notes.push_back(
            absl::StrCat("the label ", Quote(label), " still names version ", number));
    }
    return manifest.pending != 0 ? UnstageIfBuiltOn(rolled_back, plan) : absl::OkStatus();
  };
  return {.action = "rollback", .plan = planner, .is_urgent = true};
}

Change Resume() {
  const auto planner = [](Plan& plan) -> absl::Status {
    ABSL_RETURN_IF_ERROR(plan.RequireVersions());
    PushActivation(plan.manifest, BaseFor(plan.manifest, /*automatic=*/true));
    return absl::OkStatus();
  };
  return {.action = "resume", .plan = planner};
}

Change Label(const std::string& label, int64_t number) {
  const auto planner = [=](Plan& plan) -> absl::Status {
    ABSL_RETURN_IF_ERROR(plan.RequireVersions());
    plan.subject = number;
    return SetLabel(plan.manifest, label, number);
  };
  return {.action = "label",
          .plan = planner,
          .is_swap = false,
          .arguments = absl::StrCat(number, " ", label)};
}

Change Canary(const Share& share) { return ShareChange("canary", &Manifest::canary, share); }

Change Shadow(const Share& share) { return ShareChange("shadow", &Manifest::shadow, share); }

Change Unload() {
  const auto planner = [](Plan& plan) {
    plan.manifest.loaded = false;
    plan.manifest.warm.clear();
    return absl::OkStatus();
  };
  return {.action = "unload", .plan = planner, .is_urgent = true};
}

Change Delete() {
  const auto planner = [](Plan& plan) {
    if (plan.serving->state == ModelState::kAbsent) return plan.serving->WhyNotServing();
    const Manifest& old = plan.manifest;
    plan.manifest = Manifest{.generation = old.generation,
                             .next_version = old.next_version,
                             .deleted = true,
                             .seen = old.seen,
                             .taken = old.taken,
                             .recent_requests = old.recent_requests,
                             .folders = {.taken = old.folders.taken, .gaps = old.folders.gaps}};
    return absl::OkStatus();
  };
  return {.action = "delete", .plan = planner, .is_swap = false, .is_urgent = true};
}

}  // namespace changes

}  // namespace torchd
