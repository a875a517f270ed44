// The one path that every change to a model takes: prepare, commit, publish.
#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/log/absl_log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

#include "core/format/text.h"
#include "core/serving/activation.h"
#include "core/serving/model.h"
#include "core/serving/warm_up.h"

namespace torchd {
namespace {

constexpr size_t kMaxRequestIdSize = 128;

std::string Now() {
  return absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", absl::Now(), absl::UTCTimeZone());
}

SwapResult ResultOf(const absl::StatusOr<ChangeResult>& result) {
  if (result.ok()) return result->staged ? SwapResult::kStaged : SwapResult::kSuccess;
  const absl::Status& failure = result.status();
  const bool refused = absl::IsInvalidArgument(failure) || absl::IsFailedPrecondition(failure) ||
                       absl::IsNotFound(failure) || absl::IsAborted(failure);
  return refused ? SwapResult::kRefused : SwapResult::kFailed;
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

absl::StatusOr<ChangeResult> Model::Swap(std::string_view action, const std::string& request_id,
                                         Plan plan) {
  const std::shared_ptr<const ModelStatus> before = status();
  Manifest& manifest = plan.manifest;

  // Prepare.
  std::shared_ptr<Version> created;
  if (plan.draft) {
    plan.draft->record.created = Now();
    ABSL_ASSIGN_OR_RETURN(created, Prepare(*plan.draft, before->current()));
    ABSL_RETURN_IF_ERROR(CheckAnswers(*created, before->current()));
    plan.notes.insert(plan.notes.end(), created->record.fit.notes.begin(),
                      created->record.fit.notes.end());
  }
  ModelStatus next{.state = manifest.loaded ? ModelState::kServing : ModelState::kUnloaded};
  ABSL_ASSIGN_OR_RETURN(next.resident, PrepareRouting(plan, created));
  if (manifest.loaded && before->state == ModelState::kServing) next.problem = before->problem;
  ChangeResult result{.version = created != nullptr ? created->record.number : manifest.current(),
                      .previous = before->manifest.current(),
                      .notes = std::move(plan.notes)};
  result.staged = result.version != manifest.current();

  // Commit.
  if (!request_id.empty())
    RememberRequest(manifest, {request_id, std::string(action), result.version, result.previous,
                               result.staged});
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
    const char* what = !manifest.loaded ? "unloaded"
                       : result.staged  ? "held, so only staged"
                                        : "serving";
    ABSL_LOG(INFO) << "model " << Quote(name()) << ": " << what << " version " << result.version
                   << " (" << action << ")";
  }
  next.manifest = std::move(manifest);
  Publish(std::move(next));
  ABSL_RETURN_IF_ERROR(Annotate(committed, "it has taken effect for now"));
  return result;
}

absl::StatusOr<ChangeResult> Model::Change(std::string_view action, const ChangeOptions& options,
                                           absl::FunctionRef<absl::Status(Plan&)> decide) {
  const auto fail = [&](const absl::Status& failure) {
    ABSL_LOG(WARNING) << ForModel(failure).message() << " (" << action << ")";
    return ForModel(failure);
  };
  if (!TakeTurn(options.abandoned))
    return fail(absl::CancelledError("the call ended before its turn came"));
  const absl::Cleanup end_turn = [this] { EndTurn(); };
  RestoreOnce().IgnoreError();  // the change may be what mends it
  const absl::Time start = absl::Now();
  const bool was_serving = status()->state == ModelState::kServing;
  bool reads_folder = false;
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
    const absl::Status decided = decide(plan);
    reads_folder = plan.reads_folder;
    ABSL_RETURN_IF_ERROR(decided);
    return Swap(action, options.request_id, std::move(plan));
  }();

  if (reads_folder) SetProblem(result.status());
  if (was_serving && (!result.ok() || (!result->replayed && result->version != result->previous))) {
    traffic_->observer->OnSwap(ResultOf(result), absl::Now() - start);
  }
  if (!result.ok()) return fail(result.status());
  return result;
}

absl::Status Model::Restore() {
  TakeTurn(nullptr);
  const absl::Cleanup end_turn = [this] { EndTurn(); };
  return ForModel(RestoreOnce());
}

absl::Status Model::RestoreOnce() {
  if (restored_) return *restored_;
  ModelStatus next;
  restored_ = [&]() -> absl::Status {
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
        ABSL_LOG(WARNING) << ForModel(warm.status()).message();
      }
    }
    ABSL_LOG(INFO) << "model " << Quote(name()) << ": serving version " << next.manifest.current()
                   << " (store)";
    return absl::OkStatus();
  }();
  Publish(std::move(next));
  if (!restored_->ok()) SetProblem(*restored_);
  return *restored_;
}

bool Model::TakeTurn(const std::function<bool()>& abandoned) {
  const absl::MutexLock lock(turn_mutex_);
  for (bool is_free = false; !is_free;) {
    is_free =
        turn_mutex_.AwaitWithTimeout(absl::Condition(&turn_is_free_), absl::Milliseconds(100));
    if (abandoned && abandoned()) return false;
  }
  turn_is_free_ = false;
  return true;
}

void Model::EndTurn() {
  const absl::MutexLock lock(turn_mutex_);
  turn_is_free_ = true;
}

absl::StatusOr<std::shared_ptr<Version>> Model::Prepare(const Draft& draft,
                                                        const Version* current) const {
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<Version> version, loader_.Load(draft, traffic_, current));
  WarmUp(*version, current);
  if (current == nullptr || current->module != version->module) {
    for (const std::string& warning : version->Warnings())
      ABSL_LOG(WARNING) << "model " << Quote(name()) << " version " << draft.record.number << ": "
                        << warning;
  }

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

// The versions that will answer: the plan's current one, then those that stay warm.
absl::StatusOr<std::vector<std::shared_ptr<Version>>> Model::PrepareRouting(
    Plan& plan, const std::shared_ptr<Version>& created) const {
  Manifest& manifest = plan.manifest;
  const std::shared_ptr<const ModelStatus> before = status();
  const Version* const current = before->current();
  std::vector<std::shared_ptr<Version>> resident;
  if (!manifest.loaded) return resident;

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
  std::erase_if(manifest.warm, [&](int64_t number) { return before->Resident(number) == nullptr; });
  resident.push_back(std::move(target));
  for (const int64_t number : manifest.warm) resident.push_back(before->Resident(number));
  return resident;
}

void Model::Publish(ModelStatus next) {
  traffic_->current_version = next.current() != nullptr ? next.current()->record.number : 0;
  if (next.current() == nullptr) traffic_->recent.Clear();
  auto published = std::make_shared<const ModelStatus>(std::move(next));
  const absl::MutexLock lock(status_mutex_);
  status_.swap(published);
}

void Model::SetProblem(const absl::Status& problem) {
  ModelStatus next = *status();
  next.problem = problem.message();
  if (!problem.ok() && next.state == ModelState::kLoading) next.state = ModelState::kFailed;
  Publish(std::move(next));
}

}  // namespace torchd
