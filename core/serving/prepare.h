// A swap's first step: everything that can fail, done before anything is written.

#pragma once

#include "core/base/status.h"
#include "core/serving/change.h"
#include "core/serving/resident_set.h"

namespace torchd {

// Loads and checks the plan's draft, and every version that gains traffic. Completes the draft's
// record, and the manifest's policy and warm versions. Returns the versions that will answer, which
// are none if the plan unloads or deletes the model.
absl::StatusOr<Residents> PrepareVersions(const ResidentSet& resident_set, Plan& plan,
                                          Prober& prober);

}  // namespace torchd
