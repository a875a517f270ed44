#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "core/base/status.h"
#include "server/folder/contents.h"
#include "server/folder/shard_guard.h"
#include "server/repository/discovery.h"
#include "server/repository/known_surveys.h"
#include "server/source/disk_follower.h"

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

  // Rejects the source's checkpoint that Read gave, and reads again with the one before it. The
  // rejected checkpoint is skipped until it or the folder's files change, or a person asks.
  absl::StatusOr<FolderContents> ReadEarlier();

  // Whether Read is due: the files differ from those it last saw, but have not changed since the
  // previous poll. So a file that is still being written is left alone.
  bool Poll();

  // Makes Poll treat the files as changed.
  void MarkUnread();

  // The lines for the field Model::passed_over. `last` is the source's checkpoint taken last.
  std::vector<std::string> PassedOver(const Followed& last) const;

 private:
  using Stamps = std::map<std::filesystem::path, std::string>;

  void FindFollowed(bool asked, FolderContents& contents);
  absl::Status ReadWeights(bool asked, FolderContents& contents);
  Stamps Restamp() const;

  ModelLocation location_;
  Stamps read_;
  Stamps polled_;
  ShardGuard shards_;
  // For the folder's own weights, which are read whenever the source's are being written.
  // `shards_` must remember the source's through that.
  ShardGuard shards_aside_;

  std::filesystem::path open_file_;  // a file that a writer had open at the last Read
  std::filesystem::path weights_;    // the file that Read chose among a folder's checkpoints
  SourceConfig standing_;
  SourceConfig source_;
  KnownSurveys surveys_;
  DiskFollower follower_;
  DiskFollower::Found followed_;             // what Read last took
  std::optional<DiskFollower::Found> next_;  // what Poll found for the next Read
};

}  // namespace torchd
