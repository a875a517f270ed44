#include "core/serving/router.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "absl/time/clock.h"

#include "core/rollout/routing.h"

namespace torchd {
namespace {

// A canary is on trial for as long as it lasts. The current version is on trial from its activation
// until it has proved itself.
void UpdateTrials(const ModelStatus& before, const ModelStatus& next) {
  for (const std::shared_ptr<LiveVersion>& live : before.resident) {
    if (next.Resident(live->number()) != live) live->trial.Stop();
  }
  const Manifest& manifest = next.manifest;
  const AutoRollbackConfig& config = manifest.policy.auto_rollback;
  const bool has_new_config = config != before.manifest.policy.auto_rollback;
  for (const std::shared_ptr<LiveVersion>& live : next.resident) {
    const int64_t number = live->number();
    if (config.enabled && number == manifest.canary.version) {
      const bool was_canary =
          before.Resident(number) == live && number == before.manifest.canary.version;
      if (!was_canary || has_new_config) live->trial.Start(config, absl::InfiniteFuture());
    } else if (!config.enabled || number != manifest.current() ||
               std::ranges::count(manifest.unproven, number) == 0) {
      live->trial.Stop();
    } else if (&live->version != before.current() || has_new_config) {
      live->trial.Start(config, TimeIn(manifest.activated) + config.period);
    }
  }
}

}  // namespace

std::shared_ptr<const ModelStatus> Router::status() const {
  const absl::ReaderMutexLock lock(mutex_);
  return status_;
}

absl::StatusOr<Route> Router::RouteFor(const PredictRequest& request) const {
  const std::shared_ptr<const ModelStatus> now = status();
  if (now->state != ModelState::kServing) return now->WhyNotServing();
  if (request.version == 0 && request.label.empty()) {
    const auto& [number, percent] = now->manifest.canary;
    if (number != 0 &&
        (request.routing_key.empty() ? canary_split_.Takes(percent)
                                     : TakesKey(request.routing_key, number, percent))) {
      if (auto canary = now->Resident(number)) return Route{std::move(canary)};
    }
    return Route{now->resident[0], request.stream == nullptr ? now->shadow : nullptr};
  }
  ABSL_ASSIGN_OR_RETURN(const int64_t number, now->Resolve(request.version, request.label));
  if (auto version = now->Resident(number)) return Route{std::move(version)};
  ABSL_RETURN_IF_ERROR(CheckVersionExists(now->manifest, number));
  return FailedPrecondition(
      "version ", number,
      RoutedVersions(now->manifest).contains(number)
          ? " could not be loaded; the daemon's log says why"
          : " is stored but not in memory; label or activate it, or raise keep_warm "
            "in the config");
}

void Router::Publish(ModelStatus next) {
  const std::shared_ptr<const ModelStatus> before = status();
  const Share& share = next.manifest.shadow;
  if (const std::shared_ptr<LiveVersion> version = next.Resident(share.version)) {
    // A shadow's report compares it with one current version, so a new one starts a new report.
    const bool goes_on = before->shadow != nullptr && before->manifest.shadow == share &&
                         before->current() == next.current();
    next.shadow = goes_on ? before->shadow : std::make_shared<Shadow>(version, share.percent);
  }
  if (before->shadow != nullptr && before->shadow != next.shadow) before->shadow->End();
  UpdateTrials(*before, next);

  for (const std::shared_ptr<LiveVersion>& live : next.resident) live->was_published = true;
  const bool serves = next.current() != nullptr;
  traffic_.current_version = serves ? next.current()->record.number : 0;
  if (!serves) traffic_.recent.Clear();
  if (serves != (before->current() != nullptr))
    traffic_.unloaded_at = serves ? INT64_MAX : absl::GetCurrentTimeNanos();

  auto published = std::make_shared<const ModelStatus>(std::move(next));
  const absl::MutexLock lock(mutex_);
  status_.swap(published);
}

}  // namespace torchd
