#include "core/serving/version_host.h"

#include <malloc.h>

#include <span>
#include <utility>

#include "absl/synchronization/notification.h"

namespace torchd {

VersionHost::VersionHost(Options options, size_t workers, size_t spare_workers)
    : options_(std::move(options)),
      workers_(workers),
      spare_workers_(spare_workers),
      crashes_(options_.crash_folder),
      budget_(options_.memory, [this] {
        head_starts_.FreeMemory();
        absl::Notification reaped;
        reaper_.Post([&] { reaped.Notify(); });
        reaped.WaitForNotification();
        malloc_trim(0);
      }) {}

std::shared_ptr<LiveVersion> VersionHost::TakeIn(Version version, std::shared_ptr<Traffic> traffic,
                                                 Census::Ticket ticket,
                                                 const LiveVersion* sibling) {
  const auto reap = [this, ticket](LiveVersion* unused) {
    reaper_.Post([this, ticket, unused] {
      census_.Remove(ticket);
      delete unused;
      census_.NoteFreed();
    });
  };
  std::shared_ptr<LiveVersion> live(
      new LiveVersion(std::move(version), std::move(traffic), workers_ + spare_workers_, sibling),
      reap);
  census_.Complete(ticket, *live);
  return live;
}

absl::Status VersionHost::CloneReplicas(LiveVersion& live) const {
  if (live.replicas.use_count() > 1) return absl::OkStatus();
  for (std::unique_ptr<Replica>& replica : std::span(*live.replicas).first(workers_)) {
    ABSL_ASSIGN_OR_RETURN(replica, live.version.prepared->Clone());
  }
  return absl::OkStatus();
}

}  // namespace torchd
