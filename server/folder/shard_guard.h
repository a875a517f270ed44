// Detects a sharded checkpoint that is half overwritten. While a trainer replaces the shards one by
// one, every file is present and valid, but the set mixes two checkpoints. A sentence
// model's encoder and Dense steps count as shards.
#pragma once

#include <filesystem>
#include <span>
#include <string>

#include "absl/time/time.h"

#include "core/base/status.h"
#include "server/folder/contents.h"

namespace torchd {

// Not thread-safe.
class ShardGuard {
 public:
  // The last whole set. Restore gives it back after a restart.
  const TakenCheckpoint& last() const { return last_; }
  void Restore(const TakenCheckpoint& last) { last_ = last; }

  // UNAVAILABLE if the files may mix two checkpoints: some have changed, and others have not been
  // written since the last complete set. The index proves nothing, as it may be written first, last
  // or in between. With `trust`, accepts any set.
  absl::Status Check(const std::filesystem::path& folder, const std::string& followed_path,
                     std::span<const ModelFile> files, bool trust);

  // Whether the last whole set came from this place, and had a file of that name.
  bool LastSetHas(const std::filesystem::path& folder, const std::string& followed_path,
                  const std::string& name) const;

  // Whether that file of the last whole set has not been written since.
  bool IsUntouched(const std::filesystem::path& folder, const std::string& name) const;

  // When the set that Check last refused will pass if left alone. InfiniteFuture if it never will.
  absl::Time settles_at() const { return settles_at_; }
  void StopWaiting() { settles_at_ = absl::InfiniteFuture(); }

 private:
  bool IsSamePlace(const std::filesystem::path& folder, const std::string& followed_path) const;

  TakenCheckpoint last_;
  std::filesystem::path folder_;  // of the last whole set, with links resolved; empty if unknown
  absl::Time settles_at_ = absl::InfiniteFuture();
};

}  // namespace torchd
