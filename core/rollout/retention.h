// Which versions may leave the store.
#pragma once

#include <cstdint>
#include <memory>
#include <set>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

#include "core/store/records.h"

namespace torchd {

struct Expiry {
  std::vector<int64_t> expired;
  absl::Time next = absl::InfiniteFuture();  // when another version will be too old
};

// The versions past a limit, except those that answer, that any rollback or a resume would
// activate next, and the newest. `max_versions` counts apart the rollback stack, the versions that
// were staged on request, those that a hold staged, and the rest.
Expiry FindExpired(const Manifest& manifest, absl::FunctionRef<absl::Time(int64_t)> created,
                   absl::Time now);

void RemoveVersion(Manifest& manifest, int64_t number);

// Keeps the versions that are being read from being removed. Thread-safe.
class Pins : public std::enable_shared_from_this<Pins> {
 public:
  using Pin = std::shared_ptr<void>;

  // Null if the version is being removed.
  Pin Add(int64_t number);

  // False if the version is pinned. Otherwise it cannot be pinned until EndRemoval.
  bool StartRemoval(int64_t number);
  void EndRemoval();

 private:
  absl::Mutex mutex_;
  std::multiset<int64_t> pinned_ ABSL_GUARDED_BY(mutex_);
  std::set<int64_t> leaving_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace torchd
