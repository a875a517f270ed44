#include "core/serving/model.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "absl/log/absl_log.h"
#include "absl/strings/str_cat.h"

#include "core/base/text.h"
#include "core/rollout/routing.h"
#include "core/serving/planners.h"

namespace torchd {

std::vector<std::string> Notices::Get() const {
  const absl::MutexLock lock(mutex_);
  return notices_;
}

void Notices::Set(const std::vector<std::string>& notices) {
  absl::ReleasableMutexLock lock(mutex_);
  const std::vector<std::string> known = std::exchange(notices_, notices);
  lock.Release();
  for (const std::string& notice : notices) {
    if (std::ranges::count(known, notice) == 0) ABSL_LOG(WARNING) << log_prefix_ << notice;
  }
}

Model::Model(std::shared_ptr<Traffic> traffic, Store& store, VersionHost& host, EventFeed& events,
             ModelState state)
    : folder_notes(absl::StrCat("model ", Quote(traffic->model), ": ")),
      passed_over(absl::StrCat("model ", Quote(traffic->model), ": passed over ")),
      traffic_(std::move(traffic)),
      files_(traffic_->model, store, host.budget()),
      router_(*traffic_, state),
      resident_set_(files_, host, traffic_),
      committer_({files_, resident_set_, router_, *traffic_, host.census(), events}),
      judge_(resident_set_, router_, committer_),
      housekeeper_(files_, router_, committer_) {}

absl::StatusOr<Route> Model::RouteFor(const PredictRequest& request) const {
  absl::StatusOr<Route> route = router_.RouteFor(request);
  if (!route.ok()) route = ForModel(route.status());
  return route;
}

bool Model::IsDueForOptimizing() {
  const std::shared_ptr<const ModelStatus> now = status();
  // A shadow's report would start again.
  return now->current() != nullptr && now->current()->awaits_request && now->shadow == nullptr &&
         !traffic_->recent.Get().empty() &&
         optimized_generation_.exchange(now->manifest.generation) != now->manifest.generation;
}

absl::StatusOr<VersionRecord> Model::Record(int64_t number, Pins::Pin* pin) const {
  if (number == 0) number = status()->manifest.current();
  if (pin != nullptr) *pin = committer_.pins().Add(number);
  const std::shared_ptr<const ModelStatus> now = status();
  if (now->state == ModelState::kLoading) return ForModel(now->WhyNotServing());
  ABSL_RETURN_IF_ERROR(ForModel(CheckVersionExists(now->manifest, number)));
  if (pin != nullptr && *pin == nullptr)
    return ForModel(NotFound("version ", number, " is being removed"));
  return files_.ReadRecord(number);
}

absl::StatusOr<ChangeResult> Model::Rollback(const ChangeOptions& options) {
  absl::StatusOr<ChangeResult> result = Commit(changes::Rollback(), options);
  if (absl::IsResourceExhausted(result.status()) && !status()->manifest.warm.empty()) {
    const auto make_room = [](Plan& plan) {
      plan.manifest.warm.clear();
      return absl::OkStatus();
    };
    if (Commit({.action = "evict", .plan = make_room, .is_swap = false, .is_urgent = true}).ok())
      result = Commit(changes::Rollback(), options);
  }
  if (!absl::IsDataLoss(result.status())) return result;
  return DataLoss(result.status().message(), "; `torchctl activate` can go to another version");
}

absl::Status Model::Restore() {
  const absl::Status restored = committer_.Restore();
  if (status()->state == ModelState::kServing) return absl::OkStatus();
  if (!absl::IsDataLoss(restored)) return ForModel(restored);

  const Manifest manifest = status()->manifest;
  std::set<int64_t> damaged = {manifest.current()};
  for (const int64_t candidate : std::views::reverse(manifest.activations)) {
    if (damaged.contains(candidate)) continue;
    const auto go_back = [&](Plan& plan) {
      ForgetActivations(plan.manifest, damaged, candidate);
      plan.is_rollback = true;
      plan.reason = restored.message();
      return absl::OkStatus();
    };
    const absl::Status tried =
        Commit({.action = "recover", .plan = go_back}, {.if_current = manifest.current()}).status();
    if (status()->state == ModelState::kServing) return absl::OkStatus();
    if (!absl::IsDataLoss(tried)) return ForModel({tried.code(), restored.message()});
    damaged.insert(candidate);
  }
  return ForModel(restored);
}

}  // namespace torchd
