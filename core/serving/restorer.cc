#include "core/serving/restorer.h"

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "absl/log/absl_log.h"
#include "absl/time/clock.h"

#include "core/base/text.h"
#include "core/rollout/routing.h"
#include "core/store/moves.h"

namespace torchd {
namespace {

// Has every stored file that equals one of `fresh`'s read from that file's own blob.
void PreferBlobsOf(const VersionRecord& fresh, const VersionFiles& files, Manifest& manifest) {
  const std::set<std::string> blobs = fresh.blobs();
  for (const int64_t number : manifest.versions) {
    const VersionRecord record = files.ReadRecord(number).value_or(VersionRecord());
    for (const StoredFile* file : record.files()) {
      if (blobs.contains(file->sha256)) MoveToOwnBlob(*file, manifest.moves);
    }
  }
  for (const std::string& blob : blobs) manifest.moves.erase(blob);
}

}  // namespace

Restorer::Restorer(const ModelParts& parts, Turn& turn, std::function<void()> check_expiry)
    : parts_(parts),
      turn_(turn),
      check_expiry_(std::move(check_expiry)),
      store_(parts.files.store()),
      is_shared_(store_.kind() == StoreKind::kShared) {}

absl::Status Restorer::Restore() {
  if (restored_) return *restored_;
  const absl::StatusOr<Manifest> stored = parts_.files.ReadManifest();
  absl::StatusOr<ModelStatus> next =
      stored.ok() ? LoadStored(*stored, /*is_urgent=*/false) : stored.status();
  if (kLostRace.IsOn(next.status())) return Restore();
  restored_ = next.status();
  if (!next.ok()) {
    ModelStatus failed{.state = parts_.router.status()->state,
                       .manifest = stored.value_or(Manifest())};
    if (is_shared_) failed.lag = {failed.manifest.generation, std::string(restored_->message())};
    parts_.router.Publish(std::move(failed));
    PublishProblem(*restored_);
    return *restored_;
  }
  if (next->state == ModelState::kServing) {
    ABSL_LOG(INFO) << "model " << Quote(model()) << ": serving version " << stored->current()
                   << " (store)";
    check_expiry_();
  }
  parts_.router.Publish(*std::move(next));
  return absl::OkStatus();
}

absl::Status Restorer::CatchUp() {
  if (!restored_ || !is_shared_) return Restore();
  const absl::StatusOr<Manifest> stored = parts_.files.ReadManifest();
  if (!stored.ok()) PublishLag(parts_.router.status()->manifest.generation + 1, stored.status());
  return stored.ok() ? CatchUpTo(*stored, /*is_urgent=*/false) : stored.status();
}

absl::Status Restorer::CatchUpTo(const Manifest& stored, bool is_urgent) {
  const std::shared_ptr<const ModelStatus> before = parts_.router.status();
  if (stored == before->manifest && !before->lag) return absl::OkStatus();
  const absl::Time start = absl::Now();
  absl::StatusOr<ModelStatus> next = LoadStored(stored, is_urgent);
  if (kLostRace.IsOn(next.status())) return next.status();

  const bool was_serving = before->state == ModelState::kServing;
  if (was_serving && next.ok() && next->current() != nullptr &&
      !before->Resident(stored.current())) {
    // A version that was only superseded while it loaded does serve. Otherwise a slow member would
    // never keep up with a fast trainer.
    const Manifest latest = store_.ReadManifest(model()).value_or(stored);
    if (std::ranges::count(latest.versions, stored.current()) > 0 &&
        std::ranges::count(latest.activations, stored.current()) == 0)
      return LostRace("the version was rolled back while it loaded");
  }
  if (was_serving && (!next.ok() || next->current() != before->current())) {
    parts_.traffic.observer->OnSwap(next.ok() ? SwapResult::kSuccess : SwapResult::kFailed,
                                    absl::Now() - start);
  }
  if (!next.ok()) {
    if (!was_serving) {
      restored_ = next.status();
      parts_.router.Publish({.state = ModelState::kFailed,
                             .problem = std::string(next.status().message()),
                             .manifest = stored,
                             .lag = before->lag});
    }
    PublishLag(stored.generation, next.status());
    return next.status();
  }

  const bool serves = next->state == ModelState::kServing;
  if (stored.generation == 0 ||
      (was_serving && serves && stored.followed == before->manifest.followed))
    next->problem = before->problem;
  parts_.router.Publish(*std::move(next));
  restored_ = absl::OkStatus();
  if (stored.policy.retention.max_age_ms != 0) check_expiry_();
  if (before->state == ModelState::kFailed && serves)
    ABSL_LOG(INFO) << "model " << Quote(model()) << ": serving version " << stored.current();
  for (Event& event : store_.ReadEvents(model(), SIZE_MAX).value_or(std::vector<Event>())) {
    if (event.generation > before->manifest.generation && event.generation <= stored.generation)
      parts_.events.Add(std::move(event));
  }
  return absl::OkStatus();
}

// The status that serves `stored`. Its versions passed their checks when they were committed.
absl::StatusOr<ModelStatus> Restorer::LoadStored(const Manifest& stored, bool is_urgent) {
  if (!stored.loaded || stored.current() == 0) return StatusOf(stored, {});
  const std::shared_ptr<const ModelStatus> before = parts_.router.status();
  LiveVersions at_hand = before->resident;
  for (const int64_t number : ResidentVersions(stored)) {
    const std::shared_ptr<LiveVersion> live = before->Resident(number);
    if (live == nullptr) continue;
    // The version's config may have been replaced, or the whole store restored from a backup.
    const VersionRecord& loaded = live->version.record;
    const absl::StatusOr<VersionRecord> record = parts_.files.ReadRecord(number);
    if (!record.ok() && number == stored.current()) return record.status();
    if (!record.ok() || PartsOf(*record) != PartsOf(loaded) || record->created != loaded.created)
      std::erase(at_hand, live);
  }
  absl::StatusOr<Residents> residents;
  const auto gather = [&](const Turn::Question& is_in_vain) {
    Prober prober(is_in_vain);
    residents = parts_.resident_set.Gather(stored, at_hand, prober);
  };
  turn_.AssertHeld();
  if (is_urgent) {
    gather([] { return true; });  // no long warm-up for a version that is about to be left
  } else if (!turn_.YieldDuring(gather)) {
    return LostRace("another change came first");
  }
  parts_.census.NoteFreed();
  ABSL_RETURN_IF_ERROR(residents.status());
  return StatusOf(stored, *std::move(residents));
}

bool Restorer::Repair(const VersionParts& parts) {
  if (parts_.router.status()->state != ModelState::kFailed || !restored_ ||
      !absl::IsDataLoss(*restored_))
    return false;
  const absl::StatusOr<Manifest> stored = store_.ReadManifest(model());
  Draft draft;
  if (!stored.ok() || !Drafter(parts_.files, Manifest(), draft).ApplyAllParts(parts).ok())
    return false;
  Commit commit{.manifest = *stored};
  ++commit.manifest.generation;
  for (const std::shared_ptr<StagedBlob>& blob : draft.blobs) commit.blobs.push_back(blob.get());
  PreferBlobsOf(draft.record, parts_.files, commit.manifest);
  if (!store_.Apply(model(), commit).ok()) return false;
  // Removes the new files that no version names. If this fails, the next start-up tries again.
  store_.Sweep(model()).IgnoreError();
  restored_.reset();
  return true;
}

void Restorer::OptimizeLate() {
  const std::shared_ptr<const ModelStatus> before = parts_.router.status();
  if (before->current() == nullptr || !before->current()->awaits_request) return;
  absl::StatusOr<std::shared_ptr<LiveVersion>> live;
  const auto load = [&](const Turn::Question& is_in_vain) {
    Prober prober(is_in_vain);
    live = parts_.resident_set.LoadStored(before->current()->record.number, before->resident,
                                          ResidentSet::Use::kCurrent, prober);
  };
  turn_.AssertHeld();
  if (!turn_.YieldDuring(load)) return;
  if (!live.ok()) {
    ABSL_LOG(WARNING) << ForModel(model(), live.status()).message()
                      << "; it serves on, not optimized";
    return;
  }
  ABSL_LOG(INFO) << "model " << Quote(model()) << " version " << (*live)->number()
                 << ", optimized after its first request: " << (*live)->version.optimization;
  ModelStatus next = *before;
  next.resident[0] = *std::move(live);
  parts_.router.Publish(std::move(next));
  parts_.census.NoteFreed();
}

ModelStatus Restorer::StatusOf(const Manifest& manifest, Residents residents) const {
  const std::shared_ptr<const ModelStatus> before = parts_.router.status();
  ModelStatus next{.state = manifest.deleted              ? ModelState::kAbsent
                            : !manifest.loaded            ? ModelState::kUnloaded
                            : !residents.versions.empty() ? ModelState::kServing
                                                          : before->state,
                   .manifest = manifest,
                   .resident = std::move(residents.versions)};
  for (const auto& [number, failure] : residents.failures) {
    const Lag lag{manifest.generation, std::string(failure.message())};
    if (!before->lag || before->lag->why != lag.why)
      ABSL_LOG(WARNING) << ForModel(model(), failure).message();
    if (is_shared_ && RoutedVersions(manifest).contains(number)) next.lag = lag;
  }
  return next;
}

void Restorer::PublishProblem(const absl::Status& problem) {
  ModelStatus next = *parts_.router.status();
  next.problem = problem.message();
  const bool is_new_model = next.state == ModelState::kLoading ||
                            (next.state == ModelState::kAbsent &&
                             (!next.manifest.deleted || store_.kind() == StoreKind::kTransient));
  if (!problem.ok() && is_new_model) next.state = ModelState::kFailed;
  parts_.router.Publish(std::move(next));
}

void Restorer::PublishLag(int64_t generation, const absl::Status& failure) {
  ModelStatus next = *parts_.router.status();
  const Lag lag{generation, std::string(failure.message())};
  if (std::exchange(next.lag, lag) != lag)
    ABSL_LOG(WARNING) << ForModel(model(), failure).message();
  parts_.router.Publish(std::move(next));
}

}  // namespace torchd
