#pragma once

#include "core/base/status.h"
#include "core/version/prober.h"

namespace torchd {

// Both functions replace the version's prepared module with its optimised form, if that form gives
// the same answers.

// For a new version. Stores the resulting precision in the version's record.
void OptimizeAndRecord(Version& version, const RecentProbes& recent, Prober& prober);

// For a stored version. Fails if it cannot run in the precision that its record has.
absl::Status OptimizeAsRecorded(Version& version, const RecentProbes& recent, Prober& prober);

}  // namespace torchd
