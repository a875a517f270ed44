// Runs a version before it takes traffic: the second half of a swap's Prepare step.
#pragma once

#include "absl/status/status.h"

#include "core/version/version.h"

namespace torchd {

// Runs the config's samples, or else its gates' inputs and a recent request, or else zeros shaped
// like the module's own examples. Learns from them the signature's examples, whether the answers
// are random, and whether batching is safe.
// REQUIRES: `version` is not published yet.
void WarmUp(Version& version, const Version* current);

// Fails if `version` cannot answer its samples; or, with none, if it cannot answer a recent request
// that `current` answers. NaN or an infinity where `current` gives none is no answer, also to
// made-up inputs if there are no others. `current` may be null.
// It also fails if the outputs for zeros were not those that the config declares.
absl::Status CheckAnswers(const Version& version, const Version* current);

// Whether that was the second reason, which unlike the first would not be found again after a
// restart.
bool FailedOnRecentRequest(const absl::Status& status);

}  // namespace torchd
