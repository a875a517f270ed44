// The work that a change leaves for later, so that the change itself costs only what it changed.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <set>
#include <string>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

#include "core/base/status.h"
#include "core/serving/committer.h"
#include "core/store/compaction.h"

namespace torchd {

// Compacts a model's blobs, measures them, and works out the SHA-256 that a partial push left out.
// Thread-safe.
class Housekeeper {
 public:
  Housekeeper(const VersionFiles& files, const Router& router, Committer& committer)
      : files_(files), router_(router), committer_(committer) {}

  // Whether Tidy has work to do. After returning true, returns false until Tidy has been called.
  // Does not block.
  bool IsDue();
  // Blocks.
  void Tidy();

  // The compaction alone. Changes nothing if no blob is worth compacting.
  absl::Status Compact() ABSL_LOCKS_EXCLUDED(mutex_);

  // As of the last Tidy: the bytes of all versions' files, with shared bytes counted once, and what
  // counting them for each version would add.
  int64_t stored_bytes() const { return stored_bytes_; }
  int64_t shared_bytes() const { return shared_bytes_; }

 private:
  struct Use {
    DiskUsage bytes;
    std::set<std::string> whole;  // the blobs that are files
    uint64_t size = 0;
    std::string tag;  // see Store::RecordTag
  };

  // What the manifest's versions use, together.
  absl::StatusOr<Use> Measure(const Manifest& manifest) ABSL_LOCKS_EXCLUDED(mutex_);

  const VersionFiles& files_;
  const Router& router_;
  Committer& committer_;
  std::atomic<int64_t> stored_bytes_ = 0;
  std::atomic<int64_t> shared_bytes_ = 0;
  std::atomic<int64_t> not_before_ = 0;  // in Unix nanoseconds
  std::atomic<int64_t> compacted_ = 0;   // a generation
  std::atomic<int64_t> hashed_ = 0;      // a generation
  absl::Mutex mutex_;
  std::map<int64_t, Use> by_version_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace torchd
