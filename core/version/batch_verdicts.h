#pragma once

#include <atomic>
#include <cstdint>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"

namespace torchd {

// Which forms of request (see FormOf) one version answers correctly in a batch. A form goes from
// unknown to claimed, and then to allowed or back to unknown. It can be stopped from any state,
// which is final. Thread-safe.
class BatchVerdicts {
 public:
  // With `allows_unknown`, a form needs no check.
  explicit BatchVerdicts(bool allows_unknown) : allows_unknown_(allows_unknown) {}

  bool Allows(const std::string& form) const;

  // True for the one caller who should check an unknown form, and then Allow, Release or Stop it.
  // Only so many forms are remembered; later ones stay unknown.
  bool Claim(const std::string& form);
  void Allow(const std::string& form);
  void Release(const std::string& form);

  // These return whether they changed anything.
  bool Stop(const std::string& form);
  bool StopAll() { return !stopped_.exchange(true); }

  bool stopped() const { return stopped_; }

  // False after StopAll, or if every form that was checked has been stopped.
  bool AnyPossible() const;

 private:
  enum class Verdict : uint8_t { kClaimed, kAllowed, kStopped };

  const bool allows_unknown_;
  std::atomic<bool> stopped_ = false;
  mutable absl::Mutex mutex_;
  absl::flat_hash_map<std::string, Verdict> verdicts_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace torchd
