#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"

#include "server/folder/contents.h"
#include "server/folder/shard_guard.h"
#include "server/repository/discovery.h"
#include "server/source/follower.h"

namespace torchd {

// Reads one model's files, and notices when they change. Not thread-safe.
class ModelFolder {
 public:
  explicit ModelFolder(ModelLocation location);

  const ModelLocation& location() const { return location_; }
  ShardGuard& shards() { return shards_; }

  // Unless a person has `asked`, refuses a checkpoint that looks half written or half replaced.
  // `standing` is the source to follow if the folder's config states none.
  absl::StatusOr<FolderContents> Read(bool asked, const SourceConfig& standing = {});

  // Reads again, with the source's checkpoint before the one that Read gave. That one is not
  // offered again until it or the folder's files change, or a person asks.
  absl::StatusOr<FolderContents> ReadEarlier();

  // Whether the files differ from those that Read last saw, and are as they were at the last poll:
  // a file that is still being written is left alone.
  bool Poll();

  // See Model::passed_over. `last` is how far the model has followed its source.
  std::vector<std::string> PassedOver(const Followed& last) const;

 private:
  using Stamps = std::map<std::filesystem::path, std::string>;

  absl::Status ReadWeights(bool asked, FolderContents& contents);
  Stamps Restamp() const;

  ModelLocation location_;
  Stamps read_;
  Stamps polled_;
  ShardGuard shards_;

  std::filesystem::path open_file_;  // that a writer had open at the last Read
  std::filesystem::path weights_;    // the folder's own file that Read took them from
  SourceConfig standing_;
  SourceConfig source_;
  Follower follower_;
  Follower::Found followed_;             // what Read last took
  std::optional<Follower::Found> next_;  // what Poll found for it
};

}  // namespace torchd
