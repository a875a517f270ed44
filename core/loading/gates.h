#pragma once

#include <span>

#include "core/base/status.h"
#include "core/version/prober.h"

namespace torchd {

// FAILED_PRECONDITION, with the worst value, for the first gate that the version does not pass.
absl::Status CheckGates(const Version& version, std::span<const Gate> gates, Prober& prober);

}  // namespace torchd
