// Which of a model's versions answer: the rules, as pure functions of its manifest.
#pragma once

#include <cstdint>
#include <set>
#include <string>

#include "core/base/status.h"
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

// The version that a new one builds on. While the model is held, each automatic version builds on
// the last one that the hold staged.
inline int64_t BaseFor(const Manifest& manifest, bool automatic) {
  return automatic && manifest.pending != 0 ? manifest.pending : manifest.current();
}

// The current version, the canary, the shadow, and those that a label or a version policy names.
std::set<int64_t> RoutedVersions(const Manifest& manifest);
// RoutedVersions, plus the versions that stay warm.
std::set<int64_t> ResidentVersions(const Manifest& manifest);

// The versions that become current or the canary, or get a label.
std::set<int64_t> GainingTraffic(const Manifest& before, const Manifest& after);

// The newest earlier activation that passed its trial or had none; 0 if there is none.
int64_t LastProven(const Manifest& manifest);

// NOT_FOUND, with the numbers that exist, if there is no such version.
absl::Status CheckVersionExists(const Manifest& manifest, int64_t number);

// Makes a version current, and ends any hold. If it was not current, that ends any canary too.
void PushActivation(Manifest& manifest, int64_t number);

void EndHold(Manifest& manifest);

// Ends any canary, goes back to the version that was current before, and holds the model.
absl::Status PopActivation(Manifest& manifest);

// Makes it as if `numbers` had never been current, or staged by a hold. If no other version has
// ever been current, `fallback` becomes current.
void ForgetActivations(Manifest& manifest, const std::set<int64_t>& numbers, int64_t fallback);

// Version 0 removes the label.
absl::Status SetLabel(Manifest& manifest, const std::string& label, int64_t number);

// For the canary or the shadow. 0 percent ends it.
absl::Status SetShare(Manifest& manifest, Share Manifest::* which, const Share& share);

// If the manifest's current version is not `previous`, notes when it was activated, and puts it on
// trial if the policy asks for that. A rollback starts no trial. `previous` stays unproven unless
// it `did_well`.
void NoteActivation(Manifest& manifest, int64_t previous, bool is_rollback, bool did_well,
                    absl::Time now);

// The versions that a version on trial is compared with. For a canary, the current version. For the
// current version, the previous one and, if that is unproven, the last proven one.
std::vector<int64_t> BaselinesOf(const Manifest& manifest, int64_t number);

}  // namespace torchd
