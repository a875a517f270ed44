// The replicas that share a bucket. Each writes an object of its own, and writes it again to show
// that it is alive.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

#include "server/bucket/bucket.h"
#include "torchd/v1/admin.pb.h"

namespace torchd {

// Thread-safe.
class Roster {
 public:
  Roster(Bucket bucket, const std::string& name, absl::Duration period);

  // Writes this replica's object, if that has changed or a period has passed.
  absl::Status Beat(v1::Replica self);

  // In order of name. REQUIRES: Beat has just succeeded, as its object tells the bucket's time.
  absl::StatusOr<std::vector<v1::Replica>> Read();

  // Removes the objects of the replicas that have been silent for long. REQUIRES: as Read.
  absl::Status RemoveDead();

  // Removes this replica's.
  void Leave();

 private:
  struct Known {
    std::string etag;
    v1::Replica member;
  };

  // How much of the others' silence may have been the bucket's.
  absl::Duration OutageAllowance();

  const Bucket bucket_;
  const std::string key_;
  const absl::Duration period_;

  absl::Mutex beat_mutex_;
  std::string written_ ABSL_GUARDED_BY(beat_mutex_);
  absl::Time written_at_ ABSL_GUARDED_BY(beat_mutex_) = absl::InfinitePast();
  absl::Duration gap_ ABSL_GUARDED_BY(beat_mutex_);  // the last between its own beats that was long
  absl::Time gap_ended_ ABSL_GUARDED_BY(beat_mutex_) = absl::InfinitePast();

  absl::Mutex read_mutex_;
  std::map<std::string, Known> known_ ABSL_GUARDED_BY(read_mutex_);  // by key
};

}  // namespace torchd
