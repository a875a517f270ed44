#include "server/access/slow_transfers.h"

#include <map>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/log/absl_log.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"

namespace torchd {
namespace {

constexpr absl::Duration kTransferGrace = absl::Seconds(2);
constexpr double kSlowBytesPerSecond = 10e6;

// Replies this small are not counted, to save a lock. Connection and call limits bound them.
constexpr uint64_t kSmallReply = uint64_t{16} << 10U;

struct UnsentReplies {
  struct Reply {
    uint64_t bytes = 0;  // 0 once it is dropped
    std::function<void()> drop;
  };

  absl::Mutex mutex;
  uint64_t limit ABSL_GUARDED_BY(mutex) = UINT64_MAX;
  uint64_t total ABSL_GUARDED_BY(mutex) = 0;
  bool has_dropped ABSL_GUARDED_BY(mutex) = false;
  std::multimap<absl::Time, Reply> by_slowness ABSL_GUARDED_BY(mutex);
};

UnsentReplies& AllUnsent() {
  static absl::NoDestructor<UnsentReplies> all;
  return *all;
}

}  // namespace

absl::Time SlowAfter(absl::Time start, uint64_t bytes) {
  return start + kTransferGrace + absl::Seconds(static_cast<double>(bytes) / kSlowBytesPerSecond);
}

void SetUnsentLimit(uint64_t bytes) {
  UnsentReplies& all = AllUnsent();
  const absl::MutexLock lock(all.mutex);
  all.limit = bytes;
}

Unsent CountUnsent(uint64_t bytes, std::function<void()> drop) {
  if (bytes <= kSmallReply) return nullptr;
  const absl::Time now = absl::Now();
  UnsentReplies& all = AllUnsent();
  const absl::MutexLock lock(all.mutex);
  all.total += bytes;
  const auto place =
      all.by_slowness.emplace(SlowAfter(now, bytes), UnsentReplies::Reply{bytes, std::move(drop)});
  return {&all, [place](UnsentReplies* owner) {
            const absl::MutexLock sent(owner->mutex);
            owner->has_dropped |= place->second.bytes == 0;
            owner->total -= place->second.bytes;
            owner->by_slowness.erase(place);
          }};
}

bool DropSlowReplies() {
  const absl::Time now = absl::Now();
  UnsentReplies& all = AllUnsent();
  const absl::MutexLock lock(all.mutex);
  for (auto& [slow_after, reply] : all.by_slowness) {
    if (all.total <= all.limit || slow_after > now) break;
    if (reply.bytes == 0) continue;
    ABSL_LOG_EVERY_N_SEC(WARNING, 60)
        << "unread replies have passed --max-queued-size; dropping those of slow clients";
    all.total -= std::exchange(reply.bytes, 0);
    reply.drop();
  }
  return std::exchange(all.has_dropped, false);
}

}  // namespace torchd
