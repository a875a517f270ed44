// How a replica comes to serve what another has committed: a swap without its commit.
#include <algorithm>
#include <set>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/log/absl_log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

#include "core/base/text.h"
#include "core/rollout/activation.h"
#include "core/serving/model.h"
#include "core/version/run.h"

namespace torchd {

absl::Status Model::Follow() {
  turn_.Take();
  const absl::Cleanup end_turn = [this] { EndTurn(); };
  if (!restored_) return ForModel(RestoreOnce());
  const absl::StatusOr<Manifest> stored = ReadManifest();
  if (!stored.ok()) NoteLag(status()->manifest.generation + 1, stored.status());
  return ForModel(stored.ok() ? CatchUp(*stored) : stored.status());
}

void Model::NoteLag(int64_t generation, const absl::Status& failure) {
  ModelStatus next = *status();
  const Lag lag{generation, std::string(failure.message())};
  if (std::exchange(next.lag, lag) != lag) ABSL_LOG(WARNING) << ForModel(failure).message();
  Publish(std::move(next));
}

bool Model::WasRolledBack(int64_t number) const {
  const absl::StatusOr<Manifest> latest = loader_.store().ReadManifest(name());
  return latest.ok() && std::ranges::count(latest->versions, number) > 0 &&
         std::ranges::count(latest->activations, number) == 0;
}

absl::Status Model::CatchUp(const Manifest& stored, bool is_urgent) {
  const std::shared_ptr<const ModelStatus> before = status();
  if (stored == before->manifest && !before->lag) return absl::OkStatus();
  const absl::Time start = absl::Now();
  ModelStatus next{.state = before->state, .manifest = stored};
  absl::Status prepared;
  const auto prepare = [&](const std::function<bool()>& is_in_vain) {
    CheckPatience patience(is_in_vain);
    prepared = PrepareManifest(*before, next);
  };
  if (is_urgent) {
    prepare([] { return true; });  // it has no use for a long warm-up of the version that it leaves
  } else if (!turn_.YieldDuring(prepare)) {
    return absl::AbortedError("another change came first");
  }
  const bool was_serving = before->state == ModelState::kServing;
  // One that has only been superseded does serve, or a fast trainer would starve a slow replica.
  if (was_serving && prepared.ok() && next.current() != nullptr &&
      before->Resident(stored.current()) == nullptr && WasRolledBack(stored.current()))
    return absl::AbortedError("the version was rolled back while it loaded");
  if (was_serving && (!prepared.ok() || next.current() != before->current())) {
    traffic_->observer->OnSwap(prepared.ok() ? SwapResult::kSuccess : SwapResult::kFailed,
                               absl::Now() - start);
  }
  if (!prepared.ok()) {
    if (!was_serving) {
      restored_ = prepared;
      Publish({.state = ModelState::kFailed,
               .problem = std::string(prepared.message()),
               .manifest = stored,
               .lag = before->lag});
    }
    NoteLag(stored.generation, prepared);
    return prepared;
  }
  if (stored.generation == 0 || (was_serving && next.state == ModelState::kServing &&
                                 stored.followed == before->manifest.followed))
    next.problem = before->problem;
  Publish(std::move(next));
  restored_ = absl::OkStatus();
  if (stored.policy.retention.max_age_ms != 0) prune_at_ = 0;
  if (before->state == ModelState::kFailed && status()->state == ModelState::kServing)
    ABSL_LOG(INFO) << "model " << Quote(name()) << ": serving version " << stored.current();
  for (Event& event : loader_.store().ReadEvents(name(), SIZE_MAX).value_or(std::vector<Event>())) {
    if (event.generation > before->manifest.generation && event.generation <= stored.generation)
      events_.Add(std::move(event));
  }
  return absl::OkStatus();
}

absl::Status Model::PrepareManifest(const ModelStatus& before, ModelStatus& next) const {
  const Manifest& manifest = next.manifest;
  if (!manifest.loaded) next.state = ModelState::kUnloaded;
  if (manifest.deleted) next.state = ModelState::kAbsent;
  if (!manifest.loaded || manifest.current() == 0) return absl::OkStatus();
  const auto bring_in = [&](int64_t number) -> absl::Status {
    std::shared_ptr<Version> version = before.Resident(number);
    if (version != nullptr) {
      // Its config may have been replaced, or the store restored from a backup.
      ABSL_ASSIGN_OR_RETURN(const VersionRecord record,
                            loader_.store().ReadVersion(name(), number));
      if (PartsOf(record) != PartsOf(version->record) || record.created != version->record.created)
        version = nullptr;
    }
    if (version == nullptr) {
      const Version* sibling = next.current() != nullptr ? next.current() : before.current();
      ABSL_ASSIGN_OR_RETURN(version, PrepareStored(number, sibling));
    }
    next.resident.push_back(std::move(version));
    return absl::OkStatus();
  };
  ABSL_RETURN_IF_ERROR(bring_in(manifest.current()));
  next.state = ModelState::kServing;
  const std::set<int64_t> routed = RoutedVersions(manifest);
  std::set<int64_t> others = routed;
  others.insert(manifest.warm.begin(), manifest.warm.end());
  others.erase(manifest.current());
  for (const int64_t number : others) {
    const absl::Status brought = bring_in(number);
    if (brought.ok()) continue;
    if (!before.lag || before.lag->why != brought.message())
      ABSL_LOG(WARNING) << ForModel(brought).message();
    if (is_shared() && routed.contains(number))
      next.lag = Lag{manifest.generation, std::string(brought.message())};
  }
  return absl::OkStatus();
}

}  // namespace torchd
