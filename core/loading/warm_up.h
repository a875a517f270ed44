// Runs a version before it takes traffic.

#pragma once

#include <vector>

#include "core/base/status.h"
#include "core/version/prober.h"

namespace torchd {

// Runs the config's samples. Without samples, runs the gates' inputs and the recent requests, and
// without gates also the module's own example, or else zeros of the shapes that it knows. From
// these runs the version learns its signature's examples, and whether its answers are random.
// `sibling` may be null. Returns the probes that were answered, apart from the zeros.
std::vector<Probe> WarmUp(Version& version, const Version* sibling, const RecentProbes& recent,
                          Prober& prober);

// Instead of WarmUp, for a version that has the module and config of `sibling`.
void LearnFrom(const Version& sibling, Version& version);

// Fails if `version` cannot answer its samples. Without samples, fails if it cannot answer a recent
// request that `current` answers; without a recent request either, made-up inputs are used. NaN or
// an infinity where `current` gives none counts as no answer. `current` may be null.
// Also fails if the outputs for zeros were not those that the config declares.
absl::Status CheckAnswers(const Version& version, const Version* current,
                          const RecentProbes& recent, Prober& prober);

// Marks a CheckAnswers failure on a recent request. A restart forgets recent requests, so it would
// not find the failure again.
inline constexpr StatusTag kFailedOnRecentRequest("torchd/failed-on-recent-request");

}  // namespace torchd
