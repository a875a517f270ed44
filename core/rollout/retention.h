// Which versions may leave the store.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"

#include "core/store/records.h"

namespace torchd {

struct Expiry {
  std::vector<int64_t> expired;
  absl::Time next = absl::InfiniteFuture();  // when another version will be too old
};

// The versions that are past the policy's `max_versions` or `max_age`. These never expire: the
// versions in memory, those that a rollback or a resume would activate next, and the newest.
//
// `max_versions` applies separately to four groups, so that a flood of one kind cannot push out
// another: the rollback stack, versions staged on request, versions staged by a hold, and all
// versions that are not staged.
Expiry FindExpired(const Manifest& manifest, absl::FunctionRef<absl::Time(int64_t)> created,
                   absl::Time now);

void RemoveVersion(Manifest& manifest, int64_t number);

}  // namespace torchd
