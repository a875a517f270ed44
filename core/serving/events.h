// Describes changes to the models as events, and feeds the events to watchers.
#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"

#include "core/base/status.h"
#include "core/store/records.h"

namespace torchd {

// The events of one commit. `cause` has the model, time, action, message and request id, and a
// detail if the change was the daemon's own idea.
std::vector<Event> EventsBetween(const Manifest& before, const Manifest& after, const Event& cause);

// The latest events of all models. Thread-safe.
class EventFeed {
 public:
  // Also logs the event.
  void Add(Event event);

  // The oldest first.
  std::vector<Event> Latest(size_t count) const;

  // Where a reader starts, to get what is added from now on.
  uint64_t position() const;

  // The events from `position`, which it advances; none if `timeout` passes first. UNAVAILABLE once
  // the feed is closed, and RESOURCE_EXHAUSTED for a reader that has fallen too far behind.
  absl::StatusOr<std::vector<Event>> Wait(uint64_t& position, absl::Duration timeout) const;

  void Close();

 private:
  mutable absl::Mutex mutex_;
  std::deque<Event> events_ ABSL_GUARDED_BY(mutex_);
  uint64_t end_ ABSL_GUARDED_BY(mutex_) = 0;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace torchd
