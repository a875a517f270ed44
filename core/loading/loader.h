// Reads a version's files into memory, and optimises it. Warming up and gating come afterwards.
#pragma once

#include "absl/status/status.h"

#include "core/loading/version_files.h"
#include "core/version/prober.h"
#include "core/version/recent_probes.h"
#include "core/version/version.h"

namespace torchd {

// Whether the two have the same module, config and weights, apart from any adapter.
bool HaveSameBase(const VersionRecord& a, const VersionRecord& b);

// Checks what is new in the draft, and fills in `version`, whose record it completes. The version
// shares what it can with `sibling`, which may be null: the module and its optimised code, and each
// tensor and packed layer that has not changed. REQUIRES: `version` has only its limits.
absl::Status LoadVersion(const VersionFiles& files, const Draft& draft, const Version* sibling,
                         const RecentProbes& recent, Prober& prober, Version& version);

}  // namespace torchd
