// The changes that bring their own files. swap.cc carries them out.
#include <tuple>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

#include "core/base/text.h"
#include "core/format/safetensors_file.h"
#include "core/rollout/activation.h"
#include "core/serving/model.h"

namespace torchd {
namespace {

std::string PushArguments(const PushOptions& push) {
  const FitOptions& fit = push.fit;
  return absl::StrJoin(std::tuple(push.automatic, push.stage, absl::StrJoin(push.labels, "\t"),
                                  push.base, fit.partial, fit.key, absl::StrJoin(fit.ignore, "\t"),
                                  fit.allow_narrowing, fit.allow_non_finite, push.description),
                       "\n");
}

absl::Status Place(const PushOptions& push, std::string_view origin, Draft& draft,
                   Manifest& manifest, std::vector<std::string>& notes) {
  if (push.base != 0 && !push.fit.partial)
    return absl::InvalidArgumentError("only a partial push has a base version");
  draft.record.origin = origin;
  draft.record.number = AddVersion(manifest, push.stage       ? Arrival::kStaged
                                             : push.automatic ? Arrival::kAutomatic
                                                              : Arrival::kCurrent);
  if (manifest.pending == draft.record.number && !push.labels.empty()) {
    notes.emplace_back("moved no label, as the model is held");
    return absl::OkStatus();
  }
  for (const std::string& label : push.labels)
    ABSL_RETURN_IF_ERROR(SetLabel(manifest, label, draft.record.number));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ChangeResult> Model::Push(std::span<const ModelFile> checkpoint,
                                         const PushOptions& push, const ChangeOptions& options) {
  const Action action{
      .name = "push", .upload = DigestOf(checkpoint), .arguments = PushArguments(push)};
  return Change(action, options, [&](Plan& plan) -> absl::Status {
    ABSL_RETURN_IF_ERROR(RequireVersions(plan.manifest));
    const int64_t base = BaseFor(plan.manifest, push.automatic);
    ABSL_ASSIGN_OR_RETURN(Draft draft, DraftFrom(base));
    draft.asked = push.fit;
    draft.description = push.description;
    ABSL_RETURN_IF_ERROR(CarryStagedConfig(draft, plan));
    ABSL_RETURN_IF_ERROR(ApplyCheckpoint(checkpoint, loader_.store(), draft));
    if (push.fit.partial) {
      ABSL_RETURN_IF_ERROR(CheckVersionExists(plan.manifest, push.base != 0 ? push.base : base));
      ABSL_RETURN_IF_ERROR(MergeOver(push.base != 0 ? push.base : base, draft));
    }
    return Place(push, action.name, plan.draft.emplace(std::move(draft)), plan.manifest,
                 plan.notes);
  });
}

absl::StatusOr<ChangeResult> Model::Create(const FolderContents& source, const PushOptions& push,
                                           const ChangeOptions& options) {
  const Action action{
      .name = "create",
      .upload = source.module.sha256 + (source.from_bucket ? "" : DigestOf(source.checkpoint)),
      .arguments = PushArguments(push) + source.config_digest};
  return Change(action, options, [&](Plan& plan) -> absl::Status {
    if (push.fit.partial)
      return absl::InvalidArgumentError("a push with a module of its own cannot be partial");
    if (push.stage && plan.manifest.current() == 0)
      return absl::FailedPreconditionError("a model's first version cannot be staged");
    if (!plan.manifest.loaded) return status()->WhyNotServing();
    plan.manifest.deleted = false;
    Manifest nothing_seen;
    Draft& draft = plan.draft.emplace(Draft{.asked = push.fit});
    ABSL_RETURN_IF_ERROR(ApplyChangedParts(source, nothing_seen, loader_.store(), draft));

    ABSL_RETURN_IF_ERROR(Place(push, action.name, draft, plan.manifest, plan.notes));
    if (!source.from_bucket) return absl::OkStatus();
    plan.notes.push_back("took " + Quote(source.followed_path));
    if (plan.manifest.current() == draft.record.number) {
      plan.manifest.followed = *source.from_bucket;
      plan.manifest.seen.checkpoint = nothing_seen.seen.checkpoint;
    }
    return absl::OkStatus();
  });
}

// Replaces the draft's checkpoint by version `base`'s, with the draft's laid over it.
absl::Status Model::MergeOver(int64_t base, Draft& draft) const {
  ABSL_ASSIGN_OR_RETURN(const Draft stored, DraftFrom(base));
  if (stored.record.module.sha256 != draft.record.module.sha256) {
    return absl::FailedPreconditionError(absl::StrCat(
        "version ", base, " cannot be the base, as it has another module than the current one"));
  }
  const std::shared_ptr<const ModelStatus> now = status();
  const Module* module = now->ModuleOf(draft.record);
  ABSL_ASSIGN_OR_RETURN(const StoredWeights update, loader_.OpenWeights(name(), draft, module));
  ABSL_ASSIGN_OR_RETURN(const StoredWeights old, loader_.OpenWeights(name(), stored, module));
  FittedDict merged = Merge(update.spec, old, update);
  ModelFile file{.name = "model.safetensors"};
  ABSL_ASSIGN_OR_RETURN(file.bytes, WriteSafetensors(std::move(merged.dict)));
  ABSL_RETURN_IF_ERROR(ApplyCheckpoint({&file, 1}, loader_.store(), draft));
  draft.record.infinite_tensors = stored.record.infinite_tensors;
  draft.record.fit = std::move(merged.fit);
  draft.record.fit.notes.push_back(absl::StrCat("updated ", update.fit.sources.size(), " of the ",
                                                draft.record.fit.sources.size(),
                                                " tensors of version ", base));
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

}  // namespace torchd
