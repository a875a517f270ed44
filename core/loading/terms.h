// Puts an adapter's updates beside the packed layers of its base.
#pragma once

#include <functional>
#include <span>

#include "absl/status/statusor.h"

#include "core/adapter/adapter.h"
#include "core/version/version.h"

namespace torchd {

// Tells whether an update can be added beside the layers of `prepared`, which must outlive it.
std::function<bool(const LowRankUpdate&)> FitsBeside(const PreparedModule& prepared);

// REQUIRES: each update fits beside the version's prepared module.
absl::StatusOr<LowRankTerms> ReadTerms(std::span<const LowRankUpdate> updates,
                                       const Version& version);

// The same terms, beside the layers of another form. REQUIRES: both forms have one blueprint.
LowRankTerms MovedTerms(LowRankTerms terms, const PreparedModule& from, const PreparedModule& to);

}  // namespace torchd
