// The result of PEFT's merge_and_unload() is often saved into the adapter's own folder. The adapter
// would then apply twice.

#pragma once

#include <span>

#include "core/adapter/adapter.h"
#include "core/loading/draft.h"
#include "core/loading/version_files.h"

namespace torchd {

// Refuses the draft's weights, `fitted`, if they are earlier weights with `updates` added. The
// earlier weights are the module's own, and those of the current and the newest versions.
absl::Status CheckNotMergedIn(const VersionFiles& files, const Draft& draft, const Module& module,
                              std::span<const LowRankUpdate> updates, const Contents& fitted);

}  // namespace torchd
