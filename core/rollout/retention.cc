#include "core/rollout/retention.h"

#include <algorithm>

#include "core/rollout/routing.h"

namespace torchd {
namespace {

// The last `count` versions of each group.
std::set<int64_t> MostRecent(const Manifest& manifest, int64_t count) {
  std::set<int64_t> others(manifest.versions.begin(), manifest.versions.end());
  for (const int64_t number : manifest.staged) others.erase(number);
  for (const int64_t number : manifest.withheld) others.erase(number);
  std::set<int64_t> recent;
  const auto add_last = [&](const auto& numbers) {
    std::set<int64_t> last;
    for (auto number = numbers.rbegin(); number != numbers.rend() && std::ssize(last) < count;
         ++number)
      last.insert(*number);
    recent.merge(last);
  };
  add_last(manifest.activations);
  add_last(manifest.staged);
  add_last(manifest.withheld);
  add_last(others);
  return recent;
}

}  // namespace

Expiry FindExpired(const Manifest& manifest, absl::FunctionRef<absl::Time(int64_t)> created,
                   absl::Time now) {
  std::set<int64_t> kept = ResidentVersions(manifest);
  kept.insert({manifest.rollback_target(), LastProven(manifest), manifest.pending});
  kept.insert(manifest.versions.empty() ? 0 : manifest.versions.back());
  const Retention& config = manifest.policy.retention;
  const std::set<int64_t> recent = MostRecent(manifest, config.max_versions);
  Expiry expiry;
  for (const int64_t number : manifest.versions) {
    if (kept.contains(number)) continue;
    if (config.max_versions == 0 || recent.contains(number)) {
      // Versions are in order of age, so after one that is young enough, the rest are too.
      if (config.max_age_ms == 0 || expiry.next != absl::InfiniteFuture()) continue;
      const absl::Time end = created(number) + absl::Milliseconds(config.max_age_ms);
      if (end > now) {
        expiry.next = end;
        continue;
      }
    }
    expiry.expired.push_back(number);
  }
  // A base stays for as long as one of its adapters does.
  std::set<int64_t> bases;
  for (const auto& [adapter, base] : manifest.bases) {
    if (!std::ranges::binary_search(expiry.expired, adapter)) bases.insert(base);
  }
  std::erase_if(expiry.expired, [&](int64_t number) { return bases.contains(number); });
  return expiry;
}

void RemoveVersion(Manifest& manifest, int64_t number) {
  std::erase(manifest.versions, number);
  std::erase(manifest.staged, number);
  std::erase(manifest.withheld, number);
  manifest.folders.configs.erase(number);
  manifest.bases.erase(number);
  manifest.digests.erase(number);
  std::vector<int64_t>& stack = manifest.activations;
  std::erase(stack, number);
  stack.erase(std::ranges::unique(stack).begin(), stack.end());
}

}  // namespace torchd
