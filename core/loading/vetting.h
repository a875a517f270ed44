// The checks that new modules and new weights must pass before they run.
#pragma once

#include <span>

#include "absl/status/status.h"

#include "core/checkpoint/weights.h"
#include "core/loading/version_files.h"
#include "core/version/version.h"

namespace torchd {

// Refuses a hazard that the version's config does not accept. If the version uses the module's own
// weights, also refuses NaN in them, and an infinity where `before`, which may be null, has none.
absl::Status VetModule(const Version& version, const FitOptions& asked, const Version* before);

// Refuses non-finite values, and notes in `record` what the weights hold.
absl::Status VetWeights(const StoredWeights& stored, NonFiniteTensors found,
                        const FitOptions& options, VersionRecord& record);

// Carries out the draft's `merge_check`. `fitted` are the weights that `updates` are to go on.
absl::Status VetAdapterBase(const Draft& draft, std::span<const LowRankUpdate> updates,
                            const Contents& fitted, const FitOptions& options);

}  // namespace torchd
