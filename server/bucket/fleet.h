// This daemon among those that share its store. Without a bucket it is a fleet of one.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "absl/synchronization/notification.h"
#include "absl/time/time.h"

#include "core/serving/registry.h"
#include "server/bucket/bucket_store.h"
#include "server/bucket/manifest_watcher.h"
#include "server/bucket/roster.h"
#include "torchd/v1/admin.pb.h"

namespace torchd {

// Thread-safe. The destructor takes this replica off the roster.
class Fleet {
 public:
  struct Options {
    BucketStore* store = nullptr;
    absl::Duration poll_interval = absl::Seconds(1);
    bool ready_when_any_serves = false;
    std::function<bool()> has_loaded;  // the models that were there at the start
  };

  Fleet(Registry& registry, Options options);
  Fleet(const Fleet&) = delete;
  Fleet& operator=(const Fleet&) = delete;
  ~Fleet();

  // Joins the roster, and follows the bucket in the background. A replica that loads its models
  // only after this is either waited for or has the change. REQUIRES: called once.
  absl::Status Join(const std::string& name);

  // Whether it has loaded, then caught up with the bucket, and is not draining.
  bool Ready();

  // Also ends the waits.
  void Drain() { is_draining_ = true; }

  // Blocks. A wait ends early once `abandoned` says so.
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
