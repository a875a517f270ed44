#include "core/serving/activation.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"

namespace torchd {
namespace {

constexpr size_t kMaxActivations = 256;
constexpr size_t kMaxRecentRequests = 64;

}  // namespace

int64_t AddVersion(Manifest& manifest, bool automatic) {
  const int64_t number = manifest.versions.emplace_back(manifest.next_version++);
  if (automatic && manifest.held) {
    manifest.pending = number;
  } else {
    PushActivation(manifest, number);
  }
  return number;
}

absl::Status CheckVersionExists(const Manifest& manifest, int64_t number) {
  const std::vector<int64_t>& versions = manifest.versions;
  if (versions.empty()) return absl::NotFoundError("it has no versions");
  if (std::ranges::count(versions, number) > 0) return absl::OkStatus();
  return absl::NotFoundError(
      absl::StrCat("there is no version ", number, "; ",
                   versions.size() == 1 ? "the only one is "
                                        : absl::StrCat("they run from ", versions.front(), " to "),
                   versions.back()));
}

void PushActivation(Manifest& manifest, int64_t number) {
  if (manifest.current() != number) manifest.activations.push_back(number);
  if (manifest.activations.size() > kMaxActivations)
    manifest.activations.erase(manifest.activations.begin());
  manifest.held = false;
  manifest.pending = 0;
}

absl::Status PopActivation(Manifest& manifest) {
  if (manifest.activations.size() < 2) {
    return absl::FailedPreconditionError(
        absl::StrCat("there is nothing to roll back to: no version was active before version ",
                     manifest.current()));
  }
  manifest.activations.pop_back();
  manifest.held = true;
  return absl::OkStatus();
}

void UpdateWarm(Manifest& manifest, int64_t previous, int64_t keep_warm) {
  if (previous != 0) manifest.warm.insert(manifest.warm.begin(), previous);
  std::erase(manifest.warm, manifest.current());
  if (std::ssize(manifest.warm) > keep_warm) manifest.warm.resize(keep_warm);
}

void RememberRequest(Manifest& manifest, RecentRequest request) {
  std::vector<RecentRequest>& recent = manifest.recent_requests;
  if (recent.size() >= kMaxRecentRequests) recent.erase(recent.begin());
  recent.push_back(std::move(request));
}

}  // namespace torchd
