#include "core/serving/model.h"

#include <algorithm>
#include <utility>

#include "absl/log/absl_log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"

#include "core/format/text.h"
#include "core/serving/activation.h"
#include "core/serving/warm_up.h"

namespace torchd {
namespace {

constexpr size_t kMaxRequestIdSize = 128;

std::string Now() {
  return absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", absl::Now(), absl::UTCTimeZone());
}

absl::Status ForModel(const absl::Status& status, std::string_view name) {
  return Annotate(status, absl::StrCat("model ", Quote(name)));
}

absl::Status NotServing(const ModelStatus& status) {
  if (status.state == ModelState::kLoading) return absl::UnavailableError("it is still loading");
  if (status.state == ModelState::kUnloaded) {
    return absl::FailedPreconditionError("it is unloaded; `torchctl load` brings it back");
  }
  return absl::FailedPreconditionError(absl::StrCat("it failed to load: ", status.problem));
}

bool SameParts(const VersionRecord& a, const VersionRecord& b) {
  return a.module.sha256 == b.module.sha256 && a.config.sha256 == b.config.sha256 &&
         a.digest() == b.digest();
}

SwapResult ResultOf(const absl::Status& failure) {
  return absl::IsInvalidArgument(failure) || absl::IsFailedPrecondition(failure)
             ? SwapResult::kRefused
             : SwapResult::kFailed;
}

// The first answer, if this is a retry.
absl::StatusOr<std::optional<ChangeResult>> Replay(const Manifest& manifest,
                                                   std::string_view action, const std::string& id) {
  if (id.size() > kMaxRequestIdSize) {
    return absl::InvalidArgumentError(
        absl::StrCat("a request id has at most ", kMaxRequestIdSize, " bytes"));
  }
  const auto first = std::ranges::find(manifest.recent_requests, id, &RecentRequest::id);
  if (first == manifest.recent_requests.end()) return std::nullopt;
  if (first->action != action) {
    return absl::InvalidArgumentError(
        absl::StrCat("the request id ", Quote(id), " was already used for: ", first->action));
  }
  return ChangeResult{.version = first->version,
                      .previous = first->previous,
                      .staged = first->staged,
                      .replayed = true};
}

}  // namespace

std::shared_ptr<Version> ModelStatus::Resident(int64_t number) const {
  for (const std::shared_ptr<Version>& version : resident) {
    if (version->record.number == number) return version;
  }
  return nullptr;
}

Model::Model(std::string name, VersionLoader& loader, std::shared_ptr<ModelObserver> observer)
    : loader_(loader),
      traffic_(std::make_shared<Traffic>()),
      status_(std::make_shared<ModelStatus>()) {
  traffic_->model = std::move(name);
  traffic_->observer = std::move(observer);
}

std::shared_ptr<const ModelStatus> Model::status() const {
  const absl::ReaderMutexLock lock(status_mutex_);
  return status_;
}

absl::StatusOr<std::shared_ptr<Version>> Model::Pick(int64_t number) const {
  const std::shared_ptr<const ModelStatus> now = status();
  if (now->state != ModelState::kServing) return ForModel(NotServing(*now), name());
  if (number == 0) return now->resident[0];
  if (std::shared_ptr<Version> version = now->Resident(number)) return version;
  ABSL_RETURN_IF_ERROR(ForModel(CheckVersionExists(now->manifest, number), name()));
  return ForModel(
      absl::FailedPreconditionError(absl::StrCat(
          "version ", number,
          " is stored but not in memory; activate it, or raise keep_warm in the config")),
      name());
}

absl::Status Model::Restore() {
  const absl::MutexLock lock(change_mutex_);
  ModelStatus next;
  const absl::Status restored = [&]() -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(next.manifest, loader_.store().ReadManifest(name()));
    if (!next.manifest.loaded) next.state = ModelState::kUnloaded;
    if (!next.manifest.loaded || next.manifest.current() == 0) return absl::OkStatus();
    ABSL_ASSIGN_OR_RETURN(std::shared_ptr<Version> current,
                          PrepareStored(next.manifest.current(), nullptr));
    next.resident.push_back(std::move(current));
    next.state = ModelState::kServing;
    for (const int64_t number : next.manifest.warm) {
      if (auto warm = PrepareStored(number, next.current()); warm.ok()) {
        next.resident.push_back(*std::move(warm));
      } else {
        ABSL_LOG(WARNING) << ForModel(warm.status(), name()).message();
      }
    }
    ABSL_LOG(INFO) << "model " << Quote(name()) << ": serving version " << next.manifest.current()
                   << " from the store";
    return absl::OkStatus();
  }();
  Publish(std::move(next));
  if (!restored.ok()) SetProblem(restored);
  return ForModel(restored, name());
}

absl::Status Model::Sync(const absl::StatusOr<ModelSource>& source) {
  const absl::Status synced = Change("sync", {}, [&](Plan& plan) -> absl::Status {
                                if (!plan.manifest.loaded) return absl::OkStatus();
                                ABSL_RETURN_IF_ERROR(source.status());
                                return PlanFromSource(&*source, nullptr, plan);
                              }).status();
  const absl::MutexLock lock(change_mutex_);
  SetProblem(synced);
  return synced;
}

absl::StatusOr<ChangeResult> Model::Load(const ModelSource* source, const ModelConfig* config,
                                         const ChangeOptions& options) {
  absl::StatusOr<ChangeResult> result = Change("load", options, [&](Plan& plan) {
    plan.manifest.loaded = true;
    return PlanFromSource(source, config, plan);
  });
  const absl::MutexLock lock(change_mutex_);
  if (result.ok() ? source != nullptr : status()->state == ModelState::kLoading)
    SetProblem(result.status());
  return result;
}

absl::StatusOr<ChangeResult> Model::Unload(const ChangeOptions& options) {
  absl::StatusOr<ChangeResult> result = Change("unload", options, [](Plan& plan) {
    plan.manifest.loaded = false;
    plan.manifest.warm.clear();
    return absl::OkStatus();
  });
  if (result.ok() && !result->replayed) {
    traffic_->recent.Offer(nullptr);
    traffic_->recent.Retry();
  }
  return result;
}

absl::StatusOr<ChangeResult> Model::Push(std::unique_ptr<StagedBlob> checkpoint, bool automatic,
                                         const ChangeOptions& options) {
  return Change("push", options, [&](Plan& plan) -> absl::Status {
    Manifest& manifest = plan.manifest;
    if (!manifest.loaded || manifest.current() == 0) return NotServing(*status());
    ABSL_ASSIGN_OR_RETURN(
        Draft draft,
        DraftFrom(automatic && manifest.pending != 0 ? manifest.pending : manifest.current()));
    ApplyCheckpoint(std::move(checkpoint), draft);
    draft.record.origin = "push";
    draft.record.number = AddVersion(manifest, automatic);
    plan.draft = std::move(draft);
    return absl::OkStatus();
  });
}

absl::StatusOr<ChangeResult> Model::Activate(int64_t number, const ChangeOptions& options) {
  return Change("activate", options, [&](Plan& plan) -> absl::Status {
    ABSL_RETURN_IF_ERROR(CheckVersionExists(plan.manifest, number));
    if (!plan.manifest.loaded) return NotServing(*status());
    PushActivation(plan.manifest, number);
    return absl::OkStatus();
  });
}

absl::StatusOr<ChangeResult> Model::Rollback(const ChangeOptions& options) {
  return Change("rollback", options, [&](Plan& plan) {
    if (!plan.manifest.loaded || plan.manifest.current() == 0) return NotServing(*status());
    plan.check_answers = false;
    return PopActivation(plan.manifest);
  });
}

absl::StatusOr<ChangeResult> Model::Resume(const ChangeOptions& options) {
  return Change("resume", options, [&](Plan& plan) {
    Manifest& manifest = plan.manifest;
    if (!manifest.loaded || manifest.current() == 0) return NotServing(*status());
    PushActivation(manifest, manifest.pending != 0 ? manifest.pending : manifest.current());
    return absl::OkStatus();
  });
}

absl::StatusOr<VersionRecord> Model::Record(int64_t number) const {
  const std::shared_ptr<const ModelStatus> now = status();
  if (now->state == ModelState::kLoading) return ForModel(NotServing(*now), name());
  if (number == 0) number = now->manifest.current();
  ABSL_RETURN_IF_ERROR(ForModel(CheckVersionExists(now->manifest, number), name()));
  return loader_.store().ReadVersion(name(), number);
}

absl::StatusOr<StateDictFile> Model::OpenStateDict(int64_t number) const {
  StateDictFile file{.name = "model.safetensors"};
  ABSL_ASSIGN_OR_RETURN(file.record, Record(number));
  if (file.record.checkpoint.empty()) {
    absl::StatusOr<StateDict> weights = loader_.OwnWeights(name(), file.record);
    if (!weights.ok()) return ForModel(weights.status(), name());
    ABSL_ASSIGN_OR_RETURN(file.bytes, AsSafetensors({*std::move(weights), {{"format", "pt"}}}));
  } else {
    const StoredFile& stored = file.record.checkpoint[0];
    file.name = stored.name;
    file.sha256 = stored.sha256;
    ABSL_ASSIGN_OR_RETURN(file.bytes, loader_.store().OpenBlob(name(), stored));
  }
  return file;
}

absl::StatusOr<ChangeResult> Model::Change(std::string_view action, const ChangeOptions& options,
                                           absl::FunctionRef<absl::Status(Plan&)> decide) {
  const absl::MutexLock lock(change_mutex_);
  const absl::Time start = absl::Now();
  const bool was_serving = status()->state == ModelState::kServing;
  absl::StatusOr<ChangeResult> result = [&]() -> absl::StatusOr<ChangeResult> {
    // The store, not memory, has the truth: the last commit's outcome may have been unknown.
    ABSL_ASSIGN_OR_RETURN(Manifest manifest, loader_.store().ReadManifest(name()));
    ABSL_ASSIGN_OR_RETURN(std::optional<ChangeResult> first,
                          Replay(manifest, action, options.request_id));
    if (first) return *std::move(first);
    if (options.if_current && *options.if_current != manifest.current()) {
      return absl::AbortedError(absl::StrCat("version ", manifest.current(),
                                             " is current, not version ", *options.if_current));
    }
    Plan plan{.manifest = std::move(manifest)};
    ABSL_RETURN_IF_ERROR(decide(plan));
    return Swap(action, options.request_id, std::move(plan));
  }();

  const absl::Duration took = absl::Now() - start;
  if (!result.ok()) {
    if (was_serving) traffic_->observer->OnSwap(ResultOf(result.status()), took);
    ABSL_LOG(WARNING) << "model " << Quote(name()) << ": "
                      << (action == "sync" ? "loading from its folder" : action)
                      << " failed: " << result.status().message();
    return ForModel(result.status(), name());
  }
  if (was_serving && !result->replayed && result->version != result->previous) {
    traffic_->observer->OnSwap(result->staged ? SwapResult::kStaged : SwapResult::kSuccess, took);
  }
  return result;
}

absl::StatusOr<ChangeResult> Model::Swap(std::string_view action, const std::string& request_id,
                                         Plan plan) {
  const std::shared_ptr<const ModelStatus> before = status();
  const Version* const current = before->current();
  Manifest& manifest = plan.manifest;
  ModelStatus next{.state = manifest.loaded ? ModelState::kServing : ModelState::kUnloaded};

  // Prepare.
  std::shared_ptr<Version> created;
  if (plan.draft) {
    ABSL_ASSIGN_OR_RETURN(created, Prepare(*plan.draft, current));
    ABSL_RETURN_IF_ERROR(CheckAnswers(*created, current));
  }
  if (manifest.loaded) {
    std::shared_ptr<Version> target = created;
    if (target == nullptr || target->record.number != manifest.current()) {
      target = before->Resident(manifest.current());
      if (target == nullptr) {
        ABSL_ASSIGN_OR_RETURN(target, PrepareStored(manifest.current(), current));
      }
      if (plan.check_answers && current != nullptr && target.get() != current) {
        ABSL_RETURN_IF_ERROR(CheckAnswers(*target, current));
      }
    }
    UpdateWarm(manifest, current != nullptr ? current->record.number : 0, target->config.keep_warm);
    std::erase_if(manifest.warm,
                  [&](int64_t number) { return before->Resident(number) == nullptr; });
    next.resident.push_back(std::move(target));
    for (const int64_t number : manifest.warm) next.resident.push_back(before->Resident(number));
    if (current != nullptr) next.problem = before->problem;
  }
  ChangeResult result{.version = created != nullptr ? created->record.number : manifest.current(),
                      .previous = before->manifest.current()};
  result.staged = result.version != manifest.current();
  if (created != nullptr) result.notes = created->record.fit.notes;

  // Commit.
  if (!request_id.empty()) {
    RememberRequest(manifest, {request_id, std::string(action), result.version, result.previous,
                               result.staged});
  }
  absl::Status committed;
  if (manifest != before->manifest) {
    ++manifest.generation;
    Commit commit{
        .manifest = manifest,
        .event = {Now(), std::string(action), result.version, manifest.current(), request_id}};
    if (plan.draft) {
      commit.new_version = &created->record;
      for (const std::unique_ptr<StagedBlob>& blob : plan.draft->blobs)
        commit.blobs.push_back(blob.get());
    }
    committed = loader_.store().Apply(name(), commit);
    const bool took_effect =
        committed.ok() || (absl::IsUnknown(committed) &&
                           loader_.store().ReadManifest(name()).value_or(Manifest()) == manifest);
    if (!took_effect) return committed;
  }

  // Publish.
  if (next.state != before->state || result.version != result.previous ||
      manifest.held != before->manifest.held) {
    ABSL_LOG(INFO) << "model " << Quote(name()) << ": "
                   << (!manifest.loaded ? "unloaded version "
                       : result.staged  ? "held, so only staged version "
                                        : "serving version ")
                   << result.version << " (" << (action == "sync" ? "folder" : action) << ")";
  }
  next.manifest = std::move(manifest);
  Publish(std::move(next));
  ABSL_RETURN_IF_ERROR(
      Annotate(committed, absl::StrCat("the ", action, " has taken effect for now, but")));
  return result;
}

absl::StatusOr<Draft> Model::DraftFrom(int64_t base) const {
  Draft draft;
  if (base != 0) {
    ABSL_ASSIGN_OR_RETURN(draft.record, loader_.store().ReadVersion(name(), base));
  }
  draft.record.created = Now();
  return draft;
}

absl::Status Model::PlanFromSource(const ModelSource* source, const ModelConfig* config,
                                   Plan& plan) const {
  Manifest& manifest = plan.manifest;
  if (source == nullptr && manifest.current() == 0)
    return absl::NotFoundError("it has no folder and no versions");
  // While the model is held, the folder's changes pile up on those that were staged before.
  const bool automatic = config == nullptr;
  ABSL_ASSIGN_OR_RETURN(
      Draft draft,
      DraftFrom(automatic && manifest.pending != 0 ? manifest.pending : manifest.current()));
  const VersionRecord base = draft.record;
  if (source != nullptr) {
    ABSL_RETURN_IF_ERROR(ApplyChangedParts(*source, manifest.seen, loader_.store(), draft));
  }
  if (config != nullptr) {
    ABSL_RETURN_IF_ERROR(ApplyConfig(*config, loader_.store(), draft));
  }
  if (SameParts(base, draft.record)) return absl::OkStatus();
  draft.record.origin = automatic ? "folder" : "load";
  draft.record.number = AddVersion(manifest, automatic);
  plan.draft = std::move(draft);
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<Version>> Model::Prepare(const Draft& draft,
                                                        const Version* current) const {
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<Version> version, loader_.Load(draft, traffic_, current));
  WarmUp(*version, current);
  return version;
}

absl::StatusOr<std::shared_ptr<Version>> Model::PrepareStored(int64_t number,
                                                              const Version* current) const {
  ABSL_ASSIGN_OR_RETURN(VersionRecord record, loader_.store().ReadVersion(name(), number));
  absl::StatusOr<std::shared_ptr<Version>> version =
      Prepare({.record = std::move(record)}, current);
  if (!version.ok()) return Annotate(version.status(), absl::StrCat("version ", number));
  return version;
}

void Model::Publish(ModelStatus next) {
  auto published = std::make_shared<const ModelStatus>(std::move(next));
  const absl::MutexLock lock(status_mutex_);
  status_.swap(published);
}

void Model::SetProblem(const absl::Status& problem) {
  ModelStatus next = *status();
  next.problem = absl::StripPrefix(problem.message(), absl::StrCat("model ", Quote(name()), ": "));
  if (!problem.ok() && next.state == ModelState::kLoading) next.state = ModelState::kFailed;
  Publish(std::move(next));
}

}  // namespace torchd
