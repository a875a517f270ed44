// The rules for a manifest's routing, as pure functions.
#pragma once

#include <cstdint>
#include <set>
#include <string>

#include "absl/status/status.h"

#include "core/store/records.h"

namespace torchd {

enum class Arrival : uint8_t {
  kCurrent,
  kAutomatic,  // becomes current unless the model is held
  kStaged,
};

// Gives the next number to a new version.
int64_t AddVersion(Manifest& manifest, Arrival arrival);

// Routes a version that has its number.
void Arrive(Manifest& manifest, int64_t number, Arrival arrival);

// What a new version builds on. While the model is held, automatic ones pile up on those that were
// staged before.
inline int64_t BaseFor(const Manifest& manifest, bool automatic) {
  return automatic && manifest.pending != 0 ? manifest.pending : manifest.current();
}

// The current version, the canary, the shadow, and those that a label or a version policy names.
std::set<int64_t> RoutedVersions(const Manifest& manifest);

// Whether the version becomes current or the canary, or gets a label.
bool GainsTraffic(const Manifest& before, const Manifest& after, int64_t number);

// The newest earlier activation that passed its trial or had none; 0 if there is none.
int64_t LastProven(const Manifest& manifest);

// NOT_FOUND, with the numbers that exist, if there is no such version.
absl::Status CheckVersionExists(const Manifest& manifest, int64_t number);

// Makes a version current, and ends any hold. If it was not current, that ends any canary too.
void PushActivation(Manifest& manifest, int64_t number);

void EndHold(Manifest& manifest);

// Ends any canary, goes back to the version that was current before, and holds the model.
absl::Status PopActivation(Manifest& manifest);

// Makes it as if these had never been current or staged by a hold. `fallback` is for an empty
// stack.
void ForgetActivations(Manifest& manifest, const std::set<int64_t>& numbers, int64_t fallback);

// Version 0 removes the label.
absl::Status SetLabel(Manifest& manifest, const std::string& label, int64_t number);

// For the canary or the shadow. 0 percent ends it.
absl::Status SetShare(Manifest& manifest, Share Manifest::* which, const Share& share);

// Keeps `previous` warm, with as many of the versions before it as `keep_warm` allows.
void UpdateWarm(Manifest& manifest, int64_t previous, int64_t keep_warm);

void RememberRequest(Manifest& manifest, RecentRequest request);

}  // namespace torchd
