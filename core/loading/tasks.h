// Gives a version the methods that its assets allow.
#pragma once

#include "core/base/status.h"
#include "core/loading/draft.h"
#include "core/loading/version_files.h"
#include "core/version/prober.h"
#include "core/version/version.h"

namespace torchd {

// Shares the tasks of `sibling`, which may be null, if its assets, module and config are the same.
// REQUIRES: the version has a prepared module.
absl::Status LoadTasks(const VersionFiles& files, const Draft& draft, const Version* sibling,
                       Prober& prober, Version& version);

}  // namespace torchd
