// Checks that a new module must pass before it runs. Stored versions are not checked again.
#pragma once

#include "absl/status/status.h"

#include "core/checkpoint/fit.h"
#include "core/version/version.h"

namespace torchd {

// Refuses a hazard that the version's config does not accept. If the version uses the module's own
// weights, also refuses NaN in them, and an infinity where `before`, which may be null, has none.
absl::Status VetModule(const Version& version, const FitOptions& asked, const Version* before);

}  // namespace torchd
