// The one path that every change to a model takes: prepare, commit, publish.
#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/log/absl_log.h"
#include "absl/random/random.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

#include "core/base/log_fields.h"
#include "core/base/text.h"
#include "core/format/sha256.h"
#include "core/rollout/activation.h"
#include "core/serving/model.h"
#include "core/serving/version_diff.h"
#include "core/version/run.h"

namespace torchd {
namespace {

constexpr size_t kMaxRequestIdSize = 128;
constexpr size_t kMaxMessageSize = 4096;

// For a commit that loses a race. Each round has a winner, so this many at once all succeed.
constexpr int kMaxTries = 10;
constexpr absl::Duration kRaceBackOff = absl::Milliseconds(50);

SwapResult ResultOf(const absl::StatusOr<ChangeResult>& result) {
  if (result.ok()) return result->staged ? SwapResult::kStaged : SwapResult::kSuccess;
  const absl::Status& failure = result.status();
  const bool refused = IsRefusal(failure) || absl::IsNotFound(failure) || absl::IsAborted(failure);
  return refused ? SwapResult::kRefused : SwapResult::kFailed;
}

absl::Status CheckSizes(const ChangeOptions& options) {
  if (options.request_id.size() <= kMaxRequestIdSize && options.message.size() <= kMaxMessageSize)
    return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("a request id has at most ", kMaxRequestIdSize,
                                                 " bytes, and a message ", kMaxMessageSize));
}

std::string DigestOfArguments(std::string_view arguments) {
  return Sha256Of(arguments).substr(0, 16);
}

// The first answer, if this is a retry.
absl::StatusOr<std::optional<ChangeResult>> Replay(const Manifest& manifest,
                                                   const RecentRequest& request, bool is_swap) {
  const auto first = std::ranges::find(manifest.recent_requests, request.id, &RecentRequest::id);
  if (first == manifest.recent_requests.end()) return std::nullopt;
  const bool has_other_arguments =
      !first->arguments.empty() && first->arguments != request.arguments;
  if (first->action != request.action || first->upload != request.upload || has_other_arguments) {
    return absl::InvalidArgumentError(
        absl::StrCat("the request id ", Quote(request.id), " was already used for: ", first->action,
                     first->action != request.action   ? ""
                     : first->upload != request.upload ? ", with other files"
                                                       : ", with other arguments",
                     "; give each change an id of its own"));
  }
  ChangeResult result{.version = first->version,
                      .previous = first->previous,
                      .generation = manifest.generation,
                      .staged = first->staged,
                      .replayed = true};
  const bool made_current = first->version != first->previous && !first->staged && is_swap;
  if (made_current && manifest.current() != 0 && manifest.current() != first->version)
    result.notes.push_back(
        absl::StrCat("version ", manifest.current(), " has since become current"));
  if (first->version != 0 && !CheckVersionExists(manifest, first->version).ok())
    result.notes.push_back(absl::StrCat("version ", first->version, " has since been removed"));
  return result;
}

// A canary is on trial throughout, and the current version from its activation.
void UpdateTrials(const ModelStatus& before, const ModelStatus& next) {
  const Manifest& manifest = next.manifest;
  for (const std::shared_ptr<Version>& version : before.resident) {
    if (next.Resident(version->record.number) != version) version->trial.Stop();
  }
  for (const std::shared_ptr<Version>& version : next.resident) {
    const AutoRollbackConfig& config = manifest.policy.auto_rollback;
    const int64_t number = version->record.number;
    const bool was_resident = before.Resident(number) == version;
    const bool is_changed = config != before.manifest.policy.auto_rollback;
    if (config.enabled && number == manifest.canary.version) {
      if (!was_resident || number != before.manifest.canary.version || is_changed)
        version->trial.Start(config, absl::InfiniteFuture());
    } else if (!config.enabled || number != manifest.current() ||
               std::ranges::count(manifest.unproven, number) == 0) {
      version->trial.Stop();
    } else if (version.get() != before.current() || is_changed) {
      version->trial.Start(config, TimeIn(manifest.activated) + config.period);
    }
  }
}

}  // namespace

absl::StatusOr<ChangeResult> Model::Swap(const Action& action, const ChangeOptions& options,
                                         Plan plan, Attempt& attempt) {
  const std::shared_ptr<const ModelStatus> before = status();
  Manifest& manifest = plan.manifest;
  const absl::Cleanup end_removal = [this] { pins_->EndRemoval(); };

  // Prepare.
  ModelStatus next{.state = manifest.deleted  ? ModelState::kAbsent
                            : manifest.loaded ? ModelState::kServing
                                              : ModelState::kUnloaded};
  absl::StatusOr<std::shared_ptr<Version>> prepared;
  const auto prepare = [&](const std::function<bool()>& is_overtaken) {
    const std::function<bool()> is_in_vain = [&] {
      return is_overtaken() || (options.abandoned && options.abandoned());
    };
    CheckPatience patience(is_in_vain);
    prepared = PrepareVersions(plan, options, next);
    if (patience.has_run_out())
      prepared = absl::CancelledError("the call ended while the version was being checked");
  };
  if (action.is_urgent) {
    prepared = PrepareVersions(plan, options, next);
  } else if (!turn_.YieldDuring(prepare)) {
    attempt.lost_race = true;
    return absl::AbortedError("another change came first");
  }
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<Version> created, std::move(prepared));
  absl::Time prune_at = absl::InfiniteFuture();
  if (next.state == ModelState::kServing) {
    PrepareTrial(plan);
    prune_at = PrepareRemovals(manifest);
    if (before->state == ModelState::kServing) next.problem = before->problem;
  }
  ChangeResult result{.version = created != nullptr ? created->record.number
                                                    : plan.subject.value_or(manifest.current()),
                      .previous = plan.base.current(),
                      .notes = std::move(plan.notes)};
  result.staged = created != nullptr && !plan.reconfigures && result.version != manifest.current();

  if (!options.request_id.empty()) {
    RememberRequest(manifest,
                    {options.request_id, std::string(action.name), result.version, result.previous,
                     result.staged, action.upload, DigestOfArguments(action.arguments)});
  }
  const bool has_changed = manifest != plan.base;
  if (has_changed) ++manifest.generation;
  result.generation = manifest.generation;
  std::vector<Event> events = EventsBetween(plan.base, manifest,
                                            {.model = name(),
                                             .time = TimeAsText(absl::Now()),
                                             .action = std::string(action.name),
                                             .version = result.version,
                                             .detail = plan.reason,
                                             .message = options.message,
                                             .request_id = options.request_id,
                                             .author = options.author});
  for (const Event& event : events) {
    if (event.action != action.name) result.notes.push_back(event.detail);
  }
  if (options.dry_run) {
    if (plan.draft && result.previous != 0) {
      ABSL_ASSIGN_OR_RETURN(const Draft current, DraftFrom(result.previous));
      ABSL_ASSIGN_OR_RETURN(result.diff, DiffDrafts(*this, current, *plan.draft));
    }
    return result;
  }

  // Commit.
  bool took_effect = true;
  absl::Status committed = has_changed ? Write(plan, events, took_effect) : absl::OkStatus();
  if (!took_effect) return committed;

  // Publish.
  // In a shared store, a replica that died in a commit may have left files.
  const bool may_have_left_files = manifest.policy.gates != plan.base.policy.gates ||
                                   !std::ranges::includes(manifest.versions, plan.base.versions) ||
                                   (is_shared() && plan.draft);
  next.manifest = std::move(manifest);
  Publish(std::move(next));
  restored_ = absl::OkStatus();
  prune_at_ = absl::ToUnixMillis(prune_at);
  if (may_have_left_files && committed.ok()) {
    if (const absl::Status swept = loader_.store().Sweep(name()); !swept.ok())
      ABSL_LOG(WARNING) << ForModel(swept).message() << "; the files of old versions remain";
  }
  for (Event& event : events) events_.Add(std::move(event));
  ABSL_RETURN_IF_ERROR(Annotate(committed, "it has taken effect for now"));
  return result;
}

absl::Status Model::Write(const Plan& plan, std::vector<Event> events, bool& took_effect) {
  Commit commit{.manifest = plan.manifest, .events = std::move(events)};
  if (plan.draft) {
    if (!plan.reconfigures) commit.new_version = &plan.draft->record;
    const std::vector<StoredFile> files = plan.draft->record.files();
    for (const std::shared_ptr<StagedBlob>& blob : plan.draft->blobs) {
      if (std::ranges::count(files, blob->Finish().sha256, &StoredFile::sha256) > 0)
        commit.blobs.push_back(blob.get());
    }
  }
  absl::Status committed = loader_.store().Apply(name(), commit);
  is_unsettled_ = absl::IsUnknown(committed);
  took_effect = committed.ok() ||
                (absl::IsUnknown(committed) &&
                 loader_.store().ReadManifest(name()).value_or(Manifest()) == plan.manifest);
  return committed;
}

absl::StatusOr<ChangeResult> Model::Change(const Action& action, const ChangeOptions& options,
                                           absl::FunctionRef<absl::Status(Plan&)> decide) {
  const auto fail = [&](const absl::Status& failure) {
    if (!options.dry_run) {
      events_.Add({.model = name(),
                   .time = TimeAsText(absl::Now()),
                   .action = "refused",
                   .current = status()->manifest.current(),
                   .detail = absl::StrCat(failure.message(), " (", action.name, ")"),
                   .request_id = options.request_id,
                   .author = options.author});
    }
    return ForModel(failure);
  };
  ABSL_RETURN_IF_ERROR(ForModel(CheckSizes(options)));
  if (!turn_.Take(options.abandoned, action.is_urgent))
    return fail(absl::CancelledError("the call ended before its turn came"));
  const absl::Cleanup end_turn = [this] { EndTurn(); };
  // The change may be what mends it. An urgent one has no use for the version that it leaves.
  if (!action.is_urgent) RestoreOnce().IgnoreError();
  const LogFields fields{.model = name(), .request_id = options.request_id};
  const LogScope log_scope(fields);
  const absl::Time start = absl::Now();
  Attempt attempt;
  absl::StatusOr<ChangeResult> result = TryChange(action, options, decide, attempt);
  for (int tries = 1; attempt.lost_race && tries < kMaxTries; ++tries) {
    absl::SleepFor(kRaceBackOff * tries * absl::Uniform(absl::BitGen(), 0.0, 1.0));
    if (options.abandoned && options.abandoned())
      return fail(absl::CancelledError(
          is_shared() ? "the call ended, and another replica has changed it since"
                      : "the call ended, and another change came first"));
    result = TryChange(action, options, decide, attempt);
  }
  if (attempt.lost_race) {
    result = absl::UnavailableError(
        absl::StrCat("other changes came first, ", kMaxTries, " times; try again"));
  }

  if (attempt.reads_folder) SetProblem(result.status());
  const bool was_attempt =
      !result.ok() ||
      (!result->replayed && (result->staged || status()->manifest.current() != result->previous));
  if (action.is_swap && attempt.was_serving && was_attempt && !options.dry_run)
    traffic_->observer->OnSwap(ResultOf(result), absl::Now() - start);
  if (!result.ok()) return fail(result.status());
  return result;
}

absl::StatusOr<ChangeResult> Model::TryChange(const Action& action, const ChangeOptions& options,
                                              absl::FunctionRef<absl::Status(Plan&)> decide,
                                              Attempt& attempt) {
  attempt = {.was_serving = status()->state == ModelState::kServing};
  // The store, not memory, has the truth: the last commit's outcome may have been unknown.
  if (is_unsettled_) {
    ABSL_RETURN_IF_ERROR(loader_.store().Settle(name()));
    is_unsettled_ = false;
  }
  ABSL_ASSIGN_OR_RETURN(const Manifest stored, ReadManifest());
  // Of any other failure to catch up, the change may be the cure.
  attempt.lost_race =
      is_shared() && restored_ && absl::IsAborted(CatchUp(stored, action.is_urgent));
  if (attempt.lost_race) return absl::AbortedError("another replica has changed it first");
  Plan plan{.manifest = stored, .base = is_shared() || !restored_ ? stored : status()->manifest};
  ABSL_ASSIGN_OR_RETURN(std::optional<ChangeResult> first,
                        Replay(stored,
                               {.id = options.request_id,
                                .action = std::string(action.name),
                                .upload = action.upload,
                                .arguments = DigestOfArguments(action.arguments)},
                               action.is_swap));
  if (first) {
    // The first try was stored, but could not learn that, and so published nothing.
    if (plan.manifest != plan.base && !options.dry_run) {
      ABSL_RETURN_IF_ERROR(
          Swap(action, {.author = options.author}, std::move(plan), attempt).status());
    }
    return *std::move(first);
  }
  if (options.if_current && *options.if_current != stored.current()) {
    return absl::AbortedError(absl::StrCat("version ", stored.current(),
                                           " is current, not version ", *options.if_current));
  }
  const absl::Status decided = decide(plan);
  attempt.reads_folder = plan.reads_folder;
  ABSL_RETURN_IF_ERROR(decided);
  absl::StatusOr<ChangeResult> result = Swap(action, options, std::move(plan), attempt);
  attempt.lost_race |= is_shared() && absl::IsAborted(result.status());
  return result;
}

void Model::ReportProblem(const std::string& problem) {
  turn_.Take();
  const absl::Cleanup end_turn = [this] { EndTurn(); };
  // A deleted model that its folder cannot bring back must not go unseen.
  if (status()->state == ModelState::kAbsent)
    Publish({.state = ModelState::kFailed, .manifest = status()->manifest});
  SetProblem(absl::FailedPreconditionError(problem));
}

void Model::EndTurn() {
  loader_.census().NoteFreed();
  turn_.End();
}

void Model::Publish(ModelStatus next) {
  const std::shared_ptr<const ModelStatus> before = status();
  const Share& shadow = next.manifest.shadow;
  if (const std::shared_ptr<Version> version = next.Resident(shadow.version)) {
    // Its figures compare it with one live version.
    const bool goes_on = before->shadow != nullptr && before->manifest.shadow == shadow &&
                         before->current() == next.current();
    next.shadow = goes_on ? before->shadow : std::make_shared<Shadow>(version, shadow.percent);
  }
  if (before->shadow != nullptr && before->shadow != next.shadow) before->shadow->End();
  UpdateTrials(*before, next);
  for (const std::shared_ptr<Version>& version : next.resident) version->was_published = true;
  traffic_->current_version = next.current() != nullptr ? next.current()->record.number : 0;
  if (next.current() == nullptr) traffic_->recent.Clear();
  if ((next.current() == nullptr) != (before->current() == nullptr))
    traffic_->unloaded_at = next.current() == nullptr ? absl::GetCurrentTimeNanos() : INT64_MAX;
  auto published = std::make_shared<const ModelStatus>(std::move(next));
  const absl::MutexLock lock(status_mutex_);
  status_.swap(published);
}

void Model::SetProblem(const absl::Status& problem) {
  ModelStatus next = *status();
  next.problem = problem.message();
  const bool is_new =
      next.state == ModelState::kLoading ||
      (next.state == ModelState::kAbsent && (!next.manifest.deleted || is_transient()));
  if (!problem.ok() && is_new) next.state = ModelState::kFailed;
  Publish(std::move(next));
}

}  // namespace torchd
