// The rules for a manifest's routing, as pure functions.
#pragma once

#include <cstdint>

#include "absl/status/status.h"

#include "core/store/records.h"

namespace torchd {

// Gives the next number to a new version. It becomes current unless it is `automatic` and the model
// is held.
int64_t AddVersion(Manifest& manifest, bool automatic);

// NOT_FOUND, with the numbers that exist, if there is no such version.
absl::Status CheckVersionExists(const Manifest& manifest, int64_t number);

// Makes a version current, and ends any hold.
void PushActivation(Manifest& manifest, int64_t number);

// Goes back to the version that was current before, and holds the model.
absl::Status PopActivation(Manifest& manifest);

// Keeps `previous` warm, with as many of the versions before it as `keep_warm` allows.
void UpdateWarm(Manifest& manifest, int64_t previous, int64_t keep_warm);

void RememberRequest(Manifest& manifest, RecentRequest request);

}  // namespace torchd
