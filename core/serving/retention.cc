#include "core/serving/retention.h"

#include <algorithm>

#include "core/serving/activation.h"

namespace torchd {

Expiry FindExpired(const Manifest& manifest, absl::FunctionRef<absl::Time(int64_t)> created,
                   absl::Time now) {
  std::set<int64_t> kept = RoutedVersions(manifest);
  kept.insert(manifest.warm.begin(), manifest.warm.end());
  kept.insert({manifest.rollback_target(), LastProven(manifest), manifest.pending});
  const Retention& config = manifest.retention;
  Expiry expiry;
  for (int64_t newer = std::ssize(manifest.versions); const int64_t number : manifest.versions) {
    --newer;
    if (newer == 0 || kept.contains(number)) continue;
    if (config.max_versions == 0 || newer < config.max_versions) {
      if (config.max_age_ms == 0) break;
      expiry.next = created(number) + absl::Milliseconds(config.max_age_ms);
      if (expiry.next > now) break;
      expiry.next = absl::InfiniteFuture();
    }
    expiry.expired.push_back(number);
  }
  return expiry;
}

void RemoveVersion(Manifest& manifest, int64_t number) {
  std::erase(manifest.versions, number);
  std::erase(manifest.staged, number);
  manifest.folders.configs.erase(number);
  std::vector<int64_t>& stack = manifest.activations;
  std::erase(stack, number);
  stack.erase(std::ranges::unique(stack).begin(), stack.end());
}

Pins::Pin Pins::Add(int64_t number) {
  const absl::MutexLock lock(mutex_);
  if (leaving_.contains(number)) return nullptr;
  return {this, [self = shared_from_this(), place = pinned_.insert(number)](void*) {
            const absl::MutexLock unpinning(self->mutex_);
            self->pinned_.erase(place);
          }};
}

bool Pins::StartRemoval(int64_t number) {
  const absl::MutexLock lock(mutex_);
  if (pinned_.contains(number)) return false;
  leaving_.insert(number);
  return true;
}

void Pins::EndRemoval() {
  const absl::MutexLock lock(mutex_);
  leaving_.clear();
}

}  // namespace torchd
