// Turns a manifest into loaded versions: for a swap, a restart, a repair and a fleet's member.

#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <utility>

#include "core/base/status.h"
#include "core/dispatch/live_version.h"
#include "core/loading/version_files.h"
#include "core/serving/version_host.h"
#include "core/version/prober.h"

namespace torchd {

struct Residents {
  LiveVersions versions;                     // the current version comes first
  std::map<int64_t, absl::Status> failures;  // the versions that could not be loaded
};

// Holds no versions itself: a ModelStatus does. Thread-safe. Every method blocks.
class ResidentSet {
 public:
  // Only the current version gets its replicas before they are needed.
  enum class Use : uint8_t { kCurrent, kOther };

  ResidentSet(const VersionFiles& files, VersionHost& host, std::shared_ptr<Traffic> traffic)
      : files_(files), host_(host), traffic_(std::move(traffic)) {}

  // The versions that the manifest routes or keeps warm. Each is taken from `at_hand` if it is
  // there, and loaded if not. Fails only if the current version cannot be loaded.
  absl::StatusOr<Residents> Gather(const Manifest& manifest, const LiveVersions& at_hand,
                                   Prober& prober) const;

  // Loads, optimises and warms up a version. It shares what it can with `others`, of which the
  // first is the current version.
  absl::StatusOr<std::shared_ptr<LiveVersion>> Load(const Draft& draft, const LiveVersions& others,
                                                    Use use, Prober& prober) const;
  absl::StatusOr<std::shared_ptr<LiveVersion>> LoadStored(int64_t number,
                                                          const LiveVersions& others, Use use,
                                                          Prober& prober) const;

  // Fails unless the version is fit to take traffic: it answers as well as `current`, which may be
  // null, and it passes the policy's gates.
  absl::Status Check(const Version& version, const Version* current, const Policy& policy,
                     Prober& prober) const;

 private:
  const VersionFiles& files_;
  VersionHost& host_;
  const std::shared_ptr<Traffic> traffic_;
};

}  // namespace torchd
