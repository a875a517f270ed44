// Detects a sharded checkpoint that is half overwritten. While a trainer replaces the shards one by
// one, every file is present and valid, but the set mixes two checkpoints.
#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <string>

#include "absl/time/time.h"

#include "core/base/status.h"
#include "server/folder/contents.h"

namespace torchd {

// Not thread-safe.
class ShardGuard {
 public:
  // Starts from the checkpoint that the model last took from its folder or its source.
  void Restore(const Manifest& manifest);

  // UNAVAILABLE if the files may mix two checkpoints: some have changed, and others have not been
  // written since the last complete set. The index proves nothing, as it may be written first, last
  // or in between. With `trust`, accepts any set.
  absl::Status Check(const std::filesystem::path& folder, const std::string& followed_path,
                     std::span<const ModelFile> files, bool trust);

  // Whether the last whole set came from this place, and had a file of that name.
  bool LastSetHas(const std::filesystem::path& folder, const std::string& followed_path,
                  const std::string& name) const;

  // When the set that Check last refused will pass if left alone. InfiniteFuture if it never will.
  absl::Time settles_at() const { return settles_at_; }
  void StopWaiting() { settles_at_ = absl::InfiniteFuture(); }

  // When the last whole set was written.
  absl::Time written() const { return written_; }

 private:
  bool IsSamePlace(const std::filesystem::path& folder, const std::string& followed_path) const;

  // The last whole set.
  std::string followed_path_;
  std::filesystem::path folder_;                // with links resolved; empty if it is not known
  std::map<std::string, std::string> digests_;  // by name
  std::map<std::string, std::string> writes_;   // LastWriteOf each shard; empty after Restore
  absl::Time written_;

  absl::Time settles_at_ = absl::InfiniteFuture();
};

}  // namespace torchd
