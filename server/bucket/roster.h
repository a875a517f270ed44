// The members of a fleet. Each writes its own object in the bucket, and rewrites it as a heartbeat.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

#include "core/base/status.h"
#include "server/bucket/bucket.h"
#include "torchd/v1/admin.pb.h"

namespace torchd {

// Thread-safe.
class Roster {
 public:
  Roster(Bucket bucket, const std::string& name, absl::Duration period);

  // Writes this member's object, if it has changed or a period has passed.
  absl::Status Beat(v1::Replica self);

  // The members, by name. REQUIRES: Beat has just succeeded, as its timestamp is the bucket's
  // clock.
  absl::StatusOr<std::vector<v1::Replica>> Read();

  // Removes the objects of members that have long been silent. REQUIRES: the same as Read.
  absl::Status RemoveDead();

  // Removes this member's object.
  void Leave();

 private:
  struct Known {
    std::string etag;
    v1::Replica member;
  };

  // How much of other members' silence may be due to a recent outage of the bucket.
  absl::Duration OutageAllowance();

  const Bucket bucket_;
  const std::string key_;
  const absl::Duration period_;

  absl::Mutex beat_mutex_;
  std::string written_ ABSL_GUARDED_BY(beat_mutex_);
  absl::Time written_at_ ABSL_GUARDED_BY(beat_mutex_) = absl::InfinitePast();
  absl::Duration gap_ ABSL_GUARDED_BY(beat_mutex_);  // the last long gap between our heartbeats
  absl::Time gap_ended_ ABSL_GUARDED_BY(beat_mutex_) = absl::InfinitePast();

  absl::Mutex read_mutex_;
  std::map<std::string, Known> known_ ABSL_GUARDED_BY(read_mutex_);  // by key
};

}  // namespace torchd
