// Works an adapter into the weights of its base.
#pragma once

#include <span>

#include "absl/status/status.h"

#include "core/adapter/adapter.h"

namespace torchd {

// Both change `fitted`, which has the module's names and dtypes, and read no tensor.
void ReplaceTensors(std::span<const StoredTensor> replaced, Contents& fitted);
absl::Status MergeUpdates(std::span<const LowRankUpdate> updates, Contents& fitted);

// Whether the weights in `fitted` are those in `earlier` with the updates added. May throw.
absl::StatusOr<bool> AreMergedIn(std::span<const LowRankUpdate> updates, const Contents& earlier,
                                 const Contents& fitted);

}  // namespace torchd
