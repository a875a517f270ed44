#include "server/bucket/fleet.h"

#include <pthread.h>

#include <algorithm>
#include <utility>

#include "absl/log/absl_log.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "google/protobuf/util/time_util.h"

#include "core/base/text.h"

namespace torchd {
namespace {

constexpr int kPollsPerHeartbeat = 10;
constexpr absl::Duration kShortestHeartbeat = absl::Seconds(1);

// How often this member checks whether it has news for the roster. Also scales the polling of
// Report while it waits for the other members.
constexpr absl::Duration kGlance = absl::Milliseconds(100);

constexpr size_t kMaxProblemSize = 1000;
constexpr size_t kEventsRead = 256;

v1::Replica::Model DescribeServed(const Model& model) {
  const std::shared_ptr<const ModelStatus> status = model.status();
  v1::Replica::Model served;
  served.set_name(model.name());
  served.set_state(static_cast<v1::ModelState>(static_cast<int>(status->state) + 1));
  served.set_generation(status->manifest.generation);
  if (const Version* current = status->current()) {
    served.set_version(current->record.number);
    served.set_digest(
        model.files().WithSha256(current->record, status->manifest, /*may_read=*/false).digest());
  }
  if (status->lag) served.set_failed_generation(status->lag->generation);
  const std::string problem = status->lag ? status->lag->why : status->Trouble();
  served.set_problem(Printable(problem.substr(0, kMaxProblemSize)));
  return served;
}

// Marks the live members that lack the change. Returns true if any of them may still take it.
bool MarkBehind(const v1::GetFleetRequest& request, bool is_deleted, v1::GetFleetResponse& fleet) {
  bool is_under_way = false;
  for (v1::Replica& member : *fleet.mutable_replicas()) {
    const auto model =
        std::ranges::find(member.models(), request.model(), &v1::Replica::Model::name);
    const bool is_known = model != member.models().end();
    const bool has_failed = is_known && model->failed_generation() >= request.generation();
    const bool has_it =
        is_known ? model->generation() >= request.generation() && !has_failed : is_deleted;
    member.set_behind(member.live() && !has_it);
    is_under_way |= member.behind() && !has_failed;
  }
  return is_under_way;
}

// A member at or past the requested generation may not serve the version that the generation added,
// if a rollback came later.
absl::Status CheckNotRolledBack(Store& store, const v1::GetFleetRequest& request) {
  ABSL_ASSIGN_OR_RETURN(const Manifest now, store.ReadManifest(request.model()));
  if (now.generation <= request.generation()) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const std::vector<Event> events,
                        store.ReadEvents(request.model(), kEventsRead));
  const auto own = std::ranges::find(events, request.generation(), &Event::generation);
  const auto rollback = std::find_if(own, events.end(), [&](const Event& event) {
    return event.generation > request.generation() && event.action.ends_with("rollback");
  });
  if (rollback == events.end()) return absl::OkStatus();
  const int64_t version = own->version;
  const bool had_traffic = own->current == version || own->action == "canary";
  if (!had_traffic || version == now.canary.version ||
      std::ranges::count(now.activations, version) > 0 || version == 0)
    return absl::OkStatus();
  return absl::AbortedError(absl::StrCat("model ", Quote(request.model()), ": version ", version,
                                         " has been rolled back since: ", rollback->detail));
}

}  // namespace

Fleet::Fleet(Registry& registry, Options options)
    : registry_(registry),
      options_(std::move(options)),
      watcher_(options_.store != nullptr
                   ? std::make_unique<ManifestWatcher>(registry, *options_.store)
                   : nullptr) {}

Fleet::~Fleet() {
  stopping_.Notify();
  if (!thread_.joinable()) return;
  thread_.join();
  if (options_.store->is_reachable()) roster_->Leave();
}

absl::Status Fleet::Join(const std::string& name) {
  name_ = name;
  if (options_.store != nullptr) {
    roster_ = std::make_unique<Roster>(
        options_.store->bucket(), name,
        std::max(kShortestHeartbeat, kPollsPerHeartbeat * options_.poll_interval));
    ABSL_RETURN_IF_ERROR(roster_->Beat(DescribeSelf()));
    thread_ = std::thread(&Fleet::Tend, this);
  }
  joined_.Notify();
  return absl::OkStatus();
}

bool Fleet::Ready() {
  if (is_draining_ || !options_.has_loaded()) return false;
  if (!has_caught_up_ &&
      (watcher_ == nullptr || watcher_->HasCaughtUp(options_.ready_when_any_serves)))
    has_caught_up_ = true;
  return has_caught_up_;
}

void Fleet::Tend() {
  pthread_setname_np(pthread_self(), "torchd-fleet");
  if (const absl::Status removed = roster_->RemoveDead(); !removed.ok())
    ABSL_LOG(WARNING) << removed.message();
  absl::Status reported;
  absl::Time next_poll = absl::Now();
  while (!stopping_.WaitForNotificationWithDeadline(std::min(next_poll, absl::Now() + kGlance))) {
    const bool polls =
        absl::Now() >= next_poll || (options_.store->is_reachable() && watcher_->IsPollAwaited());
    if (polls) {
      watcher_->Poll();
      next_poll = absl::Now() + options_.poll_interval;
    }
    if (!options_.store->is_reachable() || (!polls && !reported.ok())) continue;
    const absl::Status beaten = roster_->Beat(DescribeSelf());
    if (std::exchange(reported, beaten).ok() && !beaten.ok()) ABSL_LOG(WARNING) << beaten.message();
  }
}

v1::Replica Fleet::DescribeSelf() {
  v1::Replica self;
  self.set_name(name_);
  self.set_ready(Ready());
  for (const std::shared_ptr<Model>& model : registry_.Models()) {
    v1::Replica::Model served = DescribeServed(*model);
    if (v1::ModelState_IsValid(served.state())) *self.add_models() = std::move(served);
  }
  return self;
}

absl::StatusOr<v1::GetFleetResponse> Fleet::Look() {
  v1::GetFleetResponse fleet;
  v1::Replica self = DescribeSelf();
  if (roster_ == nullptr) {
    self.set_live(true);
    *fleet.add_replicas() = std::move(self);
    return fleet;
  }
  // A bucket that takes no writes can still be read.
  if (absl::Status beaten = roster_->Beat(std::move(self));
      !beaten.ok() && !options_.store->is_reachable())
    return beaten;
  ABSL_ASSIGN_OR_RETURN(const std::vector<v1::Replica> members, roster_->Read());
  fleet.mutable_replicas()->Assign(members.begin(), members.end());
  return fleet;
}

absl::StatusOr<v1::GetFleetResponse> Fleet::Report(const v1::GetFleetRequest& request,
                                                   const std::function<bool()>& abandoned) {
  using google::protobuf::util::TimeUtil;
  if (!joined_.HasBeenNotified()) return Unavailable("torchd is starting");
  if (!TimeUtil::IsDurationValid(request.wait()) || request.generation() < 0)
    return InvalidArgument("`wait` or `generation` is out of range");
  if (request.generation() == 0) return Look();
  ABSL_RETURN_IF_ERROR(CheckModelName(request.model()));
  ABSL_ASSIGN_OR_RETURN(const Manifest stored, registry_.store().ReadManifest(request.model()));
  const absl::Time start = absl::Now();
  const absl::Time end =
      start + absl::Milliseconds(TimeUtil::DurationToMilliseconds(request.wait()));
  while (true) {
    ABSL_ASSIGN_OR_RETURN(v1::GetFleetResponse fleet, Look());
    if (!MarkBehind(request, stored.deleted, fleet) || absl::Now() >= end || abandoned()) {
      ABSL_RETURN_IF_ERROR(CheckNotRolledBack(registry_.store(), request));
      return fleet;
    }
    if (is_draining_) return Unavailable("torchd is stopping");
    absl::SleepFor(std::clamp((absl::Now() - start) / 10, kGlance / 4, 10 * kGlance));
  }
}

}  // namespace torchd
