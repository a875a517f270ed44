#include "core/serving/committer.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/log/absl_log.h"
#include "absl/random/random.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

#include "core/base/log_fields.h"
#include "core/base/text.h"
#include "core/rollout/retention.h"
#include "core/rollout/routing.h"
#include "core/serving/prepare.h"
#include "core/serving/retries.h"

namespace torchd {
namespace {

constexpr size_t kMaxRequestIdSize = 128;
constexpr size_t kMaxMessageSize = 4096;
// Every race has a winner, so this many changes that are made at once all succeed.
constexpr int kMaxTries = 10;
constexpr absl::Duration kRaceBackOff = absl::Milliseconds(50);
constexpr absl::Duration kPruningRetryDelay = absl::Seconds(30);

SwapResult MetricFor(const absl::StatusOr<ChangeResult>& result) {
  if (result.ok()) return result->staged ? SwapResult::kStaged : SwapResult::kSuccess;
  const absl::Status& failure = result.status();
  const bool refused = IsRefusal(failure) || absl::IsNotFound(failure) || absl::IsAborted(failure);
  return refused ? SwapResult::kRefused : SwapResult::kFailed;
}

ChangeResult ResultOf(const Plan& plan) {
  const int64_t current = plan.manifest.current();
  const int64_t version = plan.draft ? plan.draft->record.number : plan.subject.value_or(current);
  return {.version = version,
          .previous = plan.base.current(),
          .staged = plan.draft && !plan.reconfigures && version != current,
          .notes = plan.notes};
}

// Whether the version that the plan replaces has done well enough on trial to be a fallback.
bool HasProvedItself(const Plan& plan) {
  const ModelStatus& serving = *plan.serving;
  return serving.current() != nullptr && serving.manifest.current() == plan.base.current() &&
         serving.resident[0]->trial.IsConvincing();
}

}  // namespace

Committer::Committer(const ModelParts& parts)
    : parts_(parts),
      store_(parts.files.store()),
      clock_(*parts.traffic.clock),
      is_shared_(store_.kind() == StoreKind::kShared),
      is_transient_(store_.kind() == StoreKind::kTransient),
      restorer_(parts, turn_, [this] { prune_at_ = 0; }) {}

absl::StatusOr<ChangeResult> Committer::Commit(const Change& change, const ChangeOptions& options) {
  if (options.request_id.size() > kMaxRequestIdSize || options.message.size() > kMaxMessageSize) {
    return ForModel(model(), InvalidArgument("a request id has at most ", kMaxRequestIdSize,
                                             " bytes, and a message ", kMaxMessageSize));
  }
  absl::StatusOr<ChangeResult> result = absl::CancelledError("the call ended before its turn came");
  const auto report_failure = [&] {
    if (result.ok() || options.dry_run) return;
    parts_.events.Add({.model = model(),
                       .time = TimeAsText(clock_.TimeNow()),
                       .action = "refused",
                       .current = parts_.router.status()->manifest.current(),
                       .detail = absl::StrCat(result.status().message(), " (", change.action, ")"),
                       .request_id = options.request_id,
                       .author = options.author});
  };
  if (turn_.TakeUnless(options.abandoned, change.is_urgent)) {
    result = CommitInTurn(change, options);
    report_failure();
    parts_.census.NoteFreed();
    turn_.End();
  } else {
    report_failure();
  }
  if (!result.ok()) return ForModel(model(), result.status());
  return result;
}

absl::StatusOr<ChangeResult> Committer::CommitInTurn(const Change& change,
                                                     const ChangeOptions& options) {
  // If restoring fails, the change may be what mends the model. An urgent change does not wait to
  // load the version that it is about to leave.
  if (!change.is_urgent) restorer_.Restore().IgnoreError();

  const LogFields fields{.model = model(), .request_id = options.request_id};
  const LogScope log_scope(fields);
  const absl::Time start = absl::Now();
  Attempt attempt;
  absl::StatusOr<ChangeResult> result = Try(change, options, attempt);
  for (int tries = 1; kLostRace.IsOn(result.status()); ++tries) {
    if (tries == kMaxTries) {
      result = Unavailable("other changes came first, ", kMaxTries, " times; try again");
      break;
    }
    clock_.Sleep(kRaceBackOff * tries * absl::Uniform(absl::BitGen(), 0.0, 1.0));
    if (options.abandoned && options.abandoned())
      return absl::CancelledError("the call ended, and another change came first");
    result = Try(change, options, attempt);
  }

  if (attempt.sets_problem) restorer_.PublishProblem(result.status());
  const bool changed_nothing =
      result.ok() &&
      (result->replayed ||
       (!result->staged && parts_.router.status()->manifest.current() == result->previous));
  if (change.is_swap && attempt.was_serving && !changed_nothing && !options.dry_run)
    parts_.traffic.observer->OnSwap(MetricFor(result), absl::Now() - start);
  return result;
}

absl::StatusOr<ChangeResult> Committer::Try(const Change& change, const ChangeOptions& options,
                                            Attempt& attempt) {
  attempt = {.was_serving = parts_.router.status()->state == ModelState::kServing};

  // Plan from the store and not from memory, as the last write's outcome may have been unknown.
  if (is_unsettled_) {
    ABSL_RETURN_IF_ERROR(store_.Settle(model()));
    is_unsettled_ = false;
  }
  ABSL_ASSIGN_OR_RETURN(const Manifest stored, parts_.files.ReadManifest());
  if (is_shared_ && restorer_.has_run()) {
    // The change may be the cure for any other failure to catch up.
    if (absl::IsAborted(restorer_.CatchUpTo(stored, change.is_urgent)))
      return LostRace("another member has changed it first");
  }
  const std::shared_ptr<const ModelStatus> serving = parts_.router.status();
  Plan plan{.files = parts_.files,
            .serving = serving,
            .base = is_shared_ || !restorer_.has_run() ? stored : serving->manifest,
            .manifest = stored};

  ABSL_ASSIGN_OR_RETURN(std::optional<ChangeResult> first,
                        FindFirstResult(stored, options.request_id, change));
  if (first) {
    // The first try may have been stored without learning so, and have published nothing.
    if (plan.manifest != plan.base && !options.dry_run) {
      ABSL_RETURN_IF_ERROR(Swap(change, {.author = options.author}, plan).status());
    }
    return *std::move(first);
  }
  if (options.if_current && *options.if_current != stored.current()) {
    return absl::AbortedError(absl::StrCat("version ", stored.current(),
                                           " is current, not version ", *options.if_current));
  }

  const absl::Status planned = change.plan(plan);
  attempt.sets_problem = plan.sets_problem;
  absl::StatusOr<ChangeResult> result = planned.ok() ? Swap(change, options, plan) : planned;
  if (!is_shared_) return result;
  if (planned.ok() && absl::IsAborted(result.status())) return kLostRace.AddTo(result.status());
  // The winner may have removed a version that the plan was built on.
  if (absl::IsNotFound(result.status()) &&
      store_.ReadManifest(model()).value_or(stored).generation != stored.generation)
    return LostRace("another member has changed it first");
  return result;
}

absl::StatusOr<ChangeResult> Committer::Swap(const Change& change, const ChangeOptions& options,
                                             Plan& plan) {
  // Prepare: load and check the versions, and complete the manifest. Nothing is changed yet.
  ABSL_ASSIGN_OR_RETURN(Residents residents, Prepare(change, options, plan));
  Manifest& manifest = plan.manifest;
  const absl::Time now = clock_.TimeNow();
  const absl::Cleanup end_removal = [this] { pins_->EndRemoval(); };
  absl::Time prune_at = absl::InfiniteFuture();
  if (!residents.versions.empty()) {
    NoteActivation(manifest, plan.base.current(), plan.is_rollback, HasProvedItself(plan), now);
    prune_at = RemoveExpired(manifest, options.dry_run);
  }
  ChangeResult result = ResultOf(plan);
  if (!options.request_id.empty()) RememberResult(manifest, options.request_id, change, result);
  const bool has_changed = manifest != plan.base;
  if (has_changed) {
    ++manifest.generation;
    NoteDigests(*plan.serving, manifest);
  }
  result.generation = manifest.generation;
  std::vector<Event> events = EventsBetween(plan.base, manifest,
                                            {.model = model(),
                                             .time = TimeAsText(now),
                                             .action = std::string(change.action),
                                             .version = result.version,
                                             .detail = plan.reason,
                                             .message = options.message,
                                             .request_id = options.request_id,
                                             .author = options.author});
  for (const Event& event : events) {
    if (event.action != change.action) result.notes.push_back(event.detail);
  }
  if (options.dry_run) {
    if (plan.draft && result.previous != 0) {
      ABSL_ASSIGN_OR_RETURN(const Draft current, parts_.files.DraftFrom(result.previous));
      ABSL_ASSIGN_OR_RETURN(result.diff,
                            DiffDrafts(parts_.files, *plan.serving, current, *plan.draft));
    }
    return result;
  }

  // Commit: from here on, a restart would serve the new manifest.
  bool took_effect = true;
  absl::Status written = has_changed ? Write(plan, events, took_effect) : absl::OkStatus();
  if (!took_effect) return written;

  // Publish: from here on, requests are routed by it.
  ModelStatus next = restorer_.StatusOf(manifest, std::move(residents));
  if (next.state == ModelState::kServing && plan.serving->state == ModelState::kServing)
    next.problem = plan.serving->problem;
  parts_.router.Publish(std::move(next));
  restorer_.NoteInStep();
  prune_at_ = absl::ToUnixMillis(prune_at);
  if (has_changed) last_written_ = manifest.generation;
  if (written.ok()) Sweep(plan);
  for (Event& event : events) parts_.events.Add(std::move(event));
  ABSL_RETURN_IF_ERROR(Annotate(written, "it has taken effect for now"));
  return result;
}

absl::StatusOr<Residents> Committer::Prepare(const Change& change, const ChangeOptions& options,
                                             Plan& plan) {
  if (is_transient_) EndHold(plan.manifest);  // nobody could resume the model
  if (plan.draft) {
    VersionRecord& record = plan.draft->record;
    if (!plan.reconfigures) {
      record.created = TimeAsText(clock_.TimeNow());
      record.message = options.message;
    }
    if (record.weights_time.empty()) record.weights_time = record.created;
    if (record.base != 0) plan.manifest.bases[record.number] = record.base;
    if (!options.dry_run) std::ranges::for_each(plan.draft->BlobsToStore(), &StagedBlob::StartSync);
  }
  // A version that a rollback has to load has not met the recent requests, and could hang on one.
  const auto needs_loading = [&](int64_t number) { return !plan.serving->Resident(number); };
  if (plan.is_rollback && std::ranges::any_of(RoutedVersions(plan.manifest), needs_loading))
    parts_.traffic.recent.Clear();

  if (change.is_urgent) {
    Prober prober;
    return PrepareVersions(parts_.resident_set, plan, prober);
  }
  absl::StatusOr<Residents> residents;
  const auto prepare = [&](const Turn::Question& is_overtaken) {
    Prober prober([&] { return is_overtaken() || (options.abandoned && options.abandoned()); });
    residents = PrepareVersions(parts_.resident_set, plan, prober);
    if (prober.has_given_up())
      residents = absl::CancelledError("the call ended while the version was being checked");
  };
  if (!turn_.YieldDuring(prepare)) return LostRace("another change came first");
  return residents;
}

// Takes the expired versions out of `manifest`, and returns when the next version will expire.
// Except in a dry run, those versions can then no longer be pinned for reading.
absl::Time Committer::RemoveExpired(Manifest& manifest, bool dry_run) const {
  if (is_transient_) manifest.policy.retention = {.max_versions = 1};
  // A version whose record is damaged is at least as old as the next version.
  const auto created = [&](int64_t number) {
    for (const int64_t other : manifest.versions) {
      if (other < number) continue;
      const absl::StatusOr<VersionRecord> record = parts_.files.ReadRecord(other);
      if (record.ok()) return TimeIn(record->created);
      if (!absl::IsDataLoss(record.status())) break;
    }
    return absl::InfiniteFuture();
  };
  Expiry expiry = FindExpired(manifest, created, clock_.TimeNow());
  for (const int64_t number : expiry.expired) {
    if (dry_run || pins_->StartRemoval(number)) {
      RemoveVersion(manifest, number);
    } else {
      expiry.next = clock_.TimeNow();
    }
  }
  return expiry.next;
}

// Keeps the digests that have been worked out since the last change, so that a restart has them.
void Committer::NoteDigests(const ModelStatus& serving, Manifest& manifest) const {
  const Version* const current = serving.current();
  if (current == nullptr || !current->record.digest().empty() ||
      !std::ranges::binary_search(manifest.versions, current->record.number))
    return;
  if (auto known = parts_.files.stored().KnownSha256(current->record.checkpoint[0]))
    manifest.digests.emplace(current->record.number, *std::move(known));
}

absl::Status Committer::Write(Plan& plan, std::vector<Event> events, bool& took_effect) {
  torchd::Commit commit{.events = std::move(events)};
  for (const std::shared_ptr<StagedBlob>& blob : plan.blobs) commit.blobs.push_back(blob.get());
  if (plan.draft) {
    if (!plan.reconfigures) commit.new_version = &plan.draft->record;
    for (StagedBlob* blob : plan.draft->BlobsToStore()) {
      commit.blobs.push_back(blob);
      plan.manifest.moves.erase(blob->Finish().sha256);  // all of it is back
    }
  }
  commit.manifest = plan.manifest;
  absl::Status written = store_.Apply(model(), commit);
  is_unsettled_ = absl::IsUnknown(written);
  took_effect =
      written.ok() ||
      (is_unsettled_ && store_.ReadManifest(model()).value_or(Manifest()) == plan.manifest);
  return written;
}

// Deletes the files that the committed plan has left without a use.
void Committer::Sweep(const Plan& plan) const {
  // In a shared store, a member that died during a commit may have left files too.
  const bool may_have_left_files =
      plan.manifest.policy.gates != plan.base.policy.gates ||
      plan.manifest.moves != plan.base.moves ||
      !std::ranges::includes(plan.manifest.versions, plan.base.versions) ||
      (is_shared_ && plan.draft);
  if (!may_have_left_files) return;
  if (const absl::Status swept = store_.Sweep(model()); !swept.ok())
    ABSL_LOG(WARNING) << ForModel(model(), swept).message() << "; the files of old versions remain";
}

absl::Status Committer::Restore() {
  const TurnLock lock(turn_);
  return restorer_.Restore();
}

absl::Status Committer::CatchUp() {
  if (!is_shared_ && parts_.router.status()->state != ModelState::kLoading) return absl::OkStatus();
  const TurnLock lock(turn_);
  return ForModel(model(), restorer_.CatchUp());
}

void Committer::OptimizeLate() {
  const TurnLock lock(turn_);
  restorer_.OptimizeLate();
}

bool Committer::Repair(const VersionParts& parts) {
  if (parts_.router.status()->state != ModelState::kFailed) return false;
  const TurnLock lock(turn_);
  return restorer_.Repair(parts);
}

void Committer::ReportProblem(const std::string& problem) {
  const TurnLock lock(turn_);
  // If a deleted model's folder cannot bring it back, the model has to be listed to say so.
  if (const auto now = parts_.router.status(); now->state == ModelState::kAbsent)
    parts_.router.Publish({.state = ModelState::kFailed, .manifest = now->manifest});
  restorer_.PublishProblem(FailedPrecondition(problem));
}

bool Committer::IsDueForPruning() {
  const absl::Time now = clock_.TimeNow();
  int64_t due = prune_at_;
  return due <= absl::ToUnixMillis(now) &&
         prune_at_.compare_exchange_strong(due, absl::ToUnixMillis(now + kPruningRetryDelay));
}

}  // namespace torchd
