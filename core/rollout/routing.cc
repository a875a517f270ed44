#include "core/rollout/routing.h"

#include <algorithm>
#include <ranges>

#include "absl/strings/str_cat.h"

#include "core/base/text.h"

namespace torchd {
namespace {

constexpr size_t kMaxActivations = 256;
constexpr size_t kMaxLabels = 4096;  // each keeps a version in memory
constexpr size_t kMaxLabelSize = 64;

void OnNewCurrent(Manifest& manifest) {
  manifest.canary = {};
  if (manifest.shadow.version == manifest.current()) manifest.shadow = {};
  std::erase(manifest.staged, manifest.current());
  std::erase(manifest.withheld, manifest.current());
}

}  // namespace

int64_t AddVersion(Manifest& manifest, Arrival arrival) {
  const int64_t number = manifest.versions.emplace_back(manifest.next_version++);
  if (arrival == Arrival::kAutomatic && manifest.held) manifest.withheld.push_back(number);
  Arrive(manifest, number, arrival);
  return number;
}

void Arrive(Manifest& manifest, int64_t number, Arrival arrival) {
  if (arrival == Arrival::kStaged) {
    manifest.staged.push_back(number);
  } else if (arrival == Arrival::kAutomatic && manifest.held) {
    manifest.pending = number == manifest.current() ? 0 : number;
  } else {
    PushActivation(manifest, number);
  }
}

std::set<int64_t> RoutedVersions(const Manifest& manifest) {
  std::set<int64_t> routed = {manifest.current(), manifest.canary.version, manifest.shadow.version};
  for (const auto& [label, number] : manifest.labels) routed.insert(number);
  routed.insert(manifest.folders.offered.begin(), manifest.folders.offered.end());
  routed.erase(0);
  return routed;
}

std::set<int64_t> ResidentVersions(const Manifest& manifest) {
  std::set<int64_t> resident = RoutedVersions(manifest);
  resident.insert(manifest.warm.begin(), manifest.warm.end());
  return resident;
}

std::set<int64_t> GainingTraffic(const Manifest& before, const Manifest& after) {
  std::vector<std::pair<std::string, int64_t>> new_labels;
  std::set_difference(after.labels.begin(), after.labels.end(), before.labels.begin(),
                      before.labels.end(), std::back_inserter(new_labels));
  std::set<int64_t> gaining;
  for (const auto& [label, number] : new_labels) gaining.insert(number);
  if (after.current() != before.current()) gaining.insert(after.current());
  if (after.canary.version != before.canary.version) gaining.insert(after.canary.version);
  gaining.erase(0);
  return gaining;
}

int64_t LastProven(const Manifest& manifest) {
  for (const int64_t number : std::views::reverse(manifest.activations)) {
    if (number != manifest.current() && std::ranges::count(manifest.unproven, number) == 0)
      return number;
  }
  return 0;
}

absl::Status CheckVersionExists(const Manifest& manifest, int64_t number) {
  const std::vector<int64_t>& versions = manifest.versions;
  if (versions.empty()) return NotFound("it has no versions");
  if (std::ranges::count(versions, number) > 0) return absl::OkStatus();
  return NotFound("there is no version ", number,
                  number > 0 && number < manifest.next_version ? " any more; " : "; ",
                  versions.size() == 1 ? "the only one is "
                                       : absl::StrCat("they run from ", versions.front(), " to "),
                  versions.back());
}

void PushActivation(Manifest& manifest, int64_t number) {
  if (manifest.current() != number) {
    manifest.activations.push_back(number);
    OnNewCurrent(manifest);
  }
  KeepLast(kMaxActivations, manifest.activations);
  EndHold(manifest);
}

void EndHold(Manifest& manifest) {
  manifest.held = false;
  manifest.pending = 0;
}

absl::Status PopActivation(Manifest& manifest) {
  if (manifest.rollback_target() == 0 && manifest.canary.version == 0) {
    return FailedPrecondition(
        "there is nothing to roll back to: no stored version was active before version ",
        manifest.current(),
        manifest.versions.size() > 1 ? "; `activate` takes any that is stored" : "");
  }
  if (manifest.rollback_target() != 0) manifest.activations.pop_back();
  OnNewCurrent(manifest);
  manifest.held = true;
  return absl::OkStatus();
}

void ForgetActivations(Manifest& manifest, const std::set<int64_t>& numbers, int64_t fallback) {
  const int64_t was_current = manifest.current();
  std::vector<int64_t>& stack = manifest.activations;
  std::erase_if(stack, [&](int64_t number) { return numbers.contains(number); });
  stack.erase(std::ranges::unique(stack).begin(), stack.end());
  if (stack.empty()) stack.push_back(fallback);
  if (numbers.contains(manifest.pending)) manifest.pending = 0;
  if (manifest.current() != was_current) OnNewCurrent(manifest);
}

absl::Status SetLabel(Manifest& manifest, const std::string& label, int64_t number) {
  if (number == 0) {
    if (manifest.labels.erase(label) > 0) return absl::OkStatus();
    return NotFound("no version has the label ", Quote(label));
  }
  if (label.size() > kMaxLabelSize || Printable(label) != label ||
      label.find_first_not_of("0123456789+- ") == std::string::npos) {
    return InvalidArgument(Quote(label), " cannot be a label; a label is 1 to ", kMaxLabelSize,
                           " bytes of printable UTF-8, and not a number");
  }
  ABSL_RETURN_IF_ERROR(CheckVersionExists(manifest, number));
  manifest.labels[label] = number;
  if (manifest.labels.size() <= kMaxLabels) return absl::OkStatus();
  return FailedPrecondition("a model has at most ", kMaxLabels, " labels; remove one first");
}

absl::Status SetShare(Manifest& manifest, Share Manifest::* which, const Share& share) {
  if (!(share.percent >= 0) || share.percent > 100)
    return InvalidArgument(share.percent, " is not a percentage from 0 to 100");
  if (share.version == 0 && share.percent > 0)
    return InvalidArgument("a percentage needs a version to go to");
  manifest.*which = {};
  if (share.percent == 0) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(CheckVersionExists(manifest, share.version));
  if (share.version == manifest.current()) {
    return FailedPrecondition("version ", share.version,
                              " is the current one; `push --stage` adds one without traffic");
  }
  manifest.*which = share;
  return absl::OkStatus();
}

void NoteActivation(Manifest& manifest, int64_t previous, bool is_rollback, bool did_well,
                    absl::Time now) {
  if (manifest.current() == previous) return;
  manifest.activated = is_rollback ? "" : TimeAsText(now);
  // `did_well` matters because a trainer may replace every version before its trial is over.
  std::erase_if(manifest.unproven, [&](int64_t number) {
    return std::ranges::count(manifest.activations, number) == 0 ||
           (number == previous ? did_well : number == manifest.current());
  });
  if (manifest.policy.auto_rollback.enabled && !is_rollback && manifest.rollback_target() != 0)
    manifest.unproven.push_back(manifest.current());
}

std::vector<int64_t> BaselinesOf(const Manifest& manifest, int64_t number) {
  if (number == manifest.canary.version) return {manifest.current()};
  std::vector<int64_t> numbers = {manifest.rollback_target(), LastProven(manifest)};
  if (numbers[1] == numbers[0]) numbers.pop_back();
  std::erase(numbers, 0);
  return numbers;
}

}  // namespace torchd
