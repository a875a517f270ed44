// Has each model catch up with what other members commit to the bucket.
#pragma once

#include <map>
#include <string>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

#include "core/serving/registry.h"
#include "core/tensor/background_pool.h"
#include "server/bucket/bucket_store.h"

namespace torchd {

// Thread-safe. The destructor waits for loads that have begun.
class ManifestWatcher {
 public:
  ManifestWatcher(Registry& registry, BucketStore& store) : registry_(registry), store_(store) {}

  // Lists the manifests, and starts to catch up with those that have changed.
  void Poll();

  // The first call asks for a poll. Returns whether every model has caught up with the manifest
  // that this poll found, or with a later one. With `or_failed`, the poll itself is enough.
  bool HasCaughtUp(bool or_failed);

  // Whether HasCaughtUp is waiting for that poll.
  bool IsPollAwaited();

 private:
  struct Watched {
    std::string served;  // the last ETag that was served in full
    std::string tried;   // the last ETag that was tried
    bool is_busy = false;
    bool is_current = false;  // its current version loaded at the last try
    absl::Duration back_off;
    absl::Time retry_at;
    std::string awaited;  // the ETag that HasCaughtUp waits for (or a later one); empty if none
  };

  void CatchUp(const std::string& name, const std::string& etag, bool is_late_enough);

  Registry& registry_;
  BucketStore& store_;
  absl::Mutex mutex_;
  std::map<std::string, Watched> watched_ ABSL_GUARDED_BY(mutex_);
  bool is_asked_ ABSL_GUARDED_BY(mutex_) = false;
  bool has_awaited_ ABSL_GUARDED_BY(mutex_) = false;
  BackgroundPool loaders_{"torchd-catch-up", 4};
};

}  // namespace torchd
