#include "server/bucket/manifest_watcher.h"

#include <algorithm>
#include <utility>

namespace torchd {
namespace {

constexpr absl::Duration kShortestCatchUpDelay = absl::Seconds(1);
constexpr absl::Duration kLongestCatchUpDelay = absl::Seconds(60);

}  // namespace

void ManifestWatcher::Poll() {
  const bool marks_awaited = IsPollAwaited();
  const bool was_reachable = store_.is_reachable();
  auto etags = store_.ListManifests();
  if (!etags.ok()) return;  // the store reports the outage
  const absl::MutexLock lock(mutex_);
  has_awaited_ |= marks_awaited;
  for (const auto& [name, watched] : watched_) etags->try_emplace(name, "missing");
  for (const auto& [name, etag] : *etags) {
    Watched& watched = watched_[name];
    if (marks_awaited && (watched.tried != etag || watched.is_busy || !watched.is_current))
      watched.awaited = etag;
    if (watched.tried != etag || !was_reachable) watched.retry_at = absl::InfinitePast();
    if (watched.is_busy || watched.served == etag || registry_.clock().TimeNow() < watched.retry_at)
      continue;
    watched.is_busy = true;
    loaders_.Post([this, name, etag, is_late = has_awaited_] { CatchUp(name, etag, is_late); });
  }
}

void ManifestWatcher::CatchUp(const std::string& name, const std::string& etag,
                              bool is_late_enough) {
  const absl::StatusOr<std::shared_ptr<Model>> model = registry_.FindOrAdd(name);
  const bool is_current = model.ok() && (*model)->committer().CatchUp().ok();
  const bool is_whole = is_current && !(*model)->status()->lag;
  const absl::MutexLock lock(mutex_);
  Watched& watched = watched_[name];
  const bool is_retry = std::exchange(watched.tried, etag) == etag;
  watched.served = is_whole ? etag : "";
  watched.is_busy = false;
  watched.is_current = is_current;
  if (is_current && (is_late_enough || watched.awaited == etag)) watched.awaited.clear();
  watched.back_off =
      is_retry ? std::min(2 * watched.back_off, kLongestCatchUpDelay) : kShortestCatchUpDelay;
  watched.retry_at = registry_.clock().TimeNow() + watched.back_off;
}

bool ManifestWatcher::IsPollAwaited() {
  const absl::MutexLock lock(mutex_);
  return is_asked_ && !has_awaited_;
}

bool ManifestWatcher::HasCaughtUp(bool or_failed) {
  const absl::MutexLock lock(mutex_);
  is_asked_ = true;
  return has_awaited_ && (or_failed || std::ranges::all_of(watched_, [](const auto& entry) {
                            return entry.second.awaited.empty();
                          }));
}

}  // namespace torchd
