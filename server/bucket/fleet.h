// This daemon's membership of the fleet that shares its store. Without a bucket, the fleet has one
// member.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <thread>

#include "absl/synchronization/notification.h"
#include "absl/time/time.h"

#include "core/base/status.h"
#include "core/serving/registry.h"
#include "server/bucket/bucket_store.h"
#include "server/bucket/manifest_watcher.h"
#include "server/bucket/roster.h"
#include "torchd/v1/admin.pb.h"

namespace torchd {

// Thread-safe. The destructor takes this member off the roster.
class Fleet {
 public:
  struct Options {
    BucketStore* store = nullptr;
    absl::Duration poll_interval = absl::Seconds(1);
    bool ready_when_any_serves = false;
    std::function<bool()> has_loaded;  // whether the models present at the start have loaded
  };

  Fleet(Registry& registry, Options options);
  Fleet(const Fleet&) = delete;
  Fleet& operator=(const Fleet&) = delete;
  ~Fleet();

  // Joins the roster, and polls the bucket in the background. Join before loading models: then any
  // change either waits for this member or is seen by its first load.
  // REQUIRES: called once.
  absl::Status Join(const std::string& name);

  // Whether this member has loaded its models, has caught up with the bucket, and is not draining.
  bool Ready();

  // Makes Ready false, and ends the waits in Report.
  void Drain() { is_draining_ = true; }

  // Blocks. The wait ends early once `abandoned` returns true.
  absl::StatusOr<v1::GetFleetResponse> Report(const v1::GetFleetRequest& request,
                                              const std::function<bool()>& abandoned);

 private:
  v1::Replica DescribeSelf();
  absl::StatusOr<v1::GetFleetResponse> Look();
  void Tend();

  Registry& registry_;
  const Options options_;
  std::string name_;
  absl::Notification joined_;  // `name_` and `roster_` are set
  std::unique_ptr<Roster> roster_;
  const std::unique_ptr<ManifestWatcher> watcher_;
  std::atomic<bool> has_caught_up_ = false;
  std::atomic<bool> is_draining_ = false;
  absl::Notification stopping_;
  std::thread thread_;
};

}  // namespace torchd
