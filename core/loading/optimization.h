#pragma once

#include <span>
#include <string>

#include "core/adapter/adapter.h"
#include "core/base/status.h"
#include "core/version/prober.h"

namespace torchd {

// Gives the version a prepared module from `proven`, which has passed its checks with other
// weights, without the plain module ever being in memory. Returns false if the form must be checked
// again.
bool Refill(Version& version, std::shared_ptr<const Blueprint> proven, WeightReader& weights);

// The next two replace the version's prepared module with its optimised form, if that form gives
// the same answers, or in a lower precision answers as accurately as the config asks. If the
// version has a blueprint that suits the weights, its module is not analysed again.

// For a new version. Stores the resulting precision in the version's record. Fails only if the
// config names a precision that is too inaccurate. `updates` are an adapter's, and are not yet in
// the weights.
absl::Status OptimizeAndRecord(Version& version, WeightReader& weights,
                               std::span<const LowRankUpdate> updates, const RecentProbes& recent,
                               Prober& prober);

// For a stored version. Fails if it cannot run in the precision that its record has.
absl::Status OptimizeAsRecorded(Version& version, WeightReader& weights, const RecentProbes& recent,
                                Prober& prober);

// For Version::optimization. REQUIRES: the version has the form that `choice` records.
std::string DescribeNarrowForm(const Version& version, const PrecisionChoice& choice);

}  // namespace torchd
