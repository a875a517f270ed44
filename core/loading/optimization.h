#pragma once

#include "absl/status/status.h"

#include "core/version/version.h"

namespace torchd {

// Each replaces the version's prepared module with its faster form, if that gives the same answers.
// REQUIRES: the version has no replicas yet, and no other thread sees it.

// For a new version. Notes in its record the precision that it then runs in.
void OptimizeAndRecord(Version& version);

// For a stored version. Fails if it cannot run in the precision that its record has.
absl::Status OptimizeAsRecorded(Version& version);

}  // namespace torchd
