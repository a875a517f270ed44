#pragma once

#include "absl/status/status.h"

#include "core/version/prober.h"

namespace torchd {

// Each replaces the version's prepared module with its faster form, if that gives the same answers.

// For a new version. Notes in its record the precision that it then runs in.
void OptimizeAndRecord(Version& version, const RecentProbes& recent, Prober& prober);

// For a stored version. Fails if it cannot run in the precision that its record has.
absl::Status OptimizeAsRecorded(Version& version, const RecentProbes& recent, Prober& prober);

}  // namespace torchd
