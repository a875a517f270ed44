// What the versions of all models share while they are in memory.

#pragma once

#include <filesystem>
#include <memory>

#include "absl/time/time.h"

#include "core/base/status.h"
#include "core/loading/crashes.h"
#include "core/loading/head_start.h"
#include "core/serving/census.h"
#include "core/tensor/background_pool.h"

namespace torchd {

// Thread-safe. REQUIRES: it outlives every version that it has taken in.
class VersionHost {
 public:
  struct Options {
    MemoryBudget::Options memory;
    absl::Duration max_check_time;       // for a probe; zero is no limit
    absl::Duration max_run_time;         // for a request, unless the version's config sets one
    std::filesystem::path crash_folder;  // see Crashes
  };

  // A spare worker clones its replica when it first needs one.
  VersionHost(Options options, size_t workers, size_t spare_workers);

  // When the last holder lets go of the result, a background thread frees it and removes `ticket`
  // from the census. `sibling` is as for LiveVersion.
  std::shared_ptr<LiveVersion> TakeIn(Version version, std::shared_ptr<Traffic> traffic,
                                      Census::Ticket ticket, const LiveVersion* sibling);

  // Clones a replica for each worker, unless the version shares another's.
  // REQUIRES: the version has not been published.
  absl::Status CloneReplicas(LiveVersion& live) const;

  const Options& options() const { return options_; }
  MemoryBudget& budget() { return budget_; }
  HeadStarts& head_starts() { return head_starts_; }
  const Crashes& crashes() const { return crashes_; }
  Census& census() { return census_; }
  const Census& census() const { return census_; }

 private:
  const Options options_;
  const size_t workers_;
  const size_t spare_workers_;
  const Crashes crashes_;
  MemoryBudget budget_;
  Census census_;
  HeadStarts head_starts_;
  BackgroundPool reaper_{"torchd-reaper", 1};
};

}  // namespace torchd
