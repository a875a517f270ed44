// Works an adapter into the weights of its base.
#pragma once

#include <cstdint>
#include <span>

#include "absl/status/status.h"

#include "core/adapter/adapter.h"

namespace torchd {

// Both change `fitted`, which has the module's names and dtypes, and read no tensor.
void ReplaceTensors(std::span<const StoredTensor> replaced, Contents& fitted);
absl::Status MergeUpdates(std::span<const LowRankUpdate> updates, Contents& fitted);

enum class Merged : uint8_t { kNo, kYes, kUnknown };

// Whether the weights in `fitted` already include the updates, or part of them. This needs no copy
// of the base: a base is nearly orthogonal to its update, so any part of the update that the
// weights contain was merged into them. An update that is no larger than a few of the weights'
// elements is lost in the noise, and gives kUnknown. May throw.
absl::StatusOr<Merged> AreMergedIn(std::span<const LowRankUpdate> updates, const Contents& fitted);

}  // namespace torchd
