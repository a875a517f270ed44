// What all the versions of one model share on the request path.

#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "absl/time/clock_interface.h"

#include "core/dispatch/observer.h"
#include "core/dispatch/scheduler.h"
#include "core/tensor/scope.h"
#include "core/version/recent_probes.h"

namespace torchd {

struct LiveVersion;

struct Traffic {
  std::string model;
  absl::Clock* clock = nullptr;  // for trials; deadlines and latencies are in real time
  std::shared_ptr<ModelObserver> observer;
  std::shared_ptr<EscapeAccount> escaped = std::make_shared<EscapeAccount>();
  std::atomic<int64_t> current_version = 0;
  std::atomic<int64_t> unloaded_at = INT64_MAX;  // in Unix nanoseconds, while it is unloaded
  std::atomic<int64_t> open_streams = 0;
  Queue queue;
  Queue shadow_queue{/*is_background=*/true};
  Queue preparing;  // see Preparers
  RecentProbes recent;
  // A worker calls this to have a version's trial judged in the background.
  std::function<void(std::shared_ptr<LiveVersion>)> judge;
};

}  // namespace torchd
