#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "core/serving/model_source.h"
#include "server/repository/discovery.h"
#include "server/repository/follower.h"

namespace torchd {

// Reads one model's files, and notices when they change. Not thread-safe.
class ModelFolder {
 public:
  explicit ModelFolder(ModelLocation location);

  const ModelLocation& location() const { return location_; }

  // Unless a person has `asked`, refuses shards that look half replaced.
  absl::StatusOr<ModelSource> Read(bool asked);

  // Whether the files differ from those that Read last saw, and are as they were at the last poll:
  // a file that is still being written is left alone.
  bool Poll();

 private:
  using Stamps = std::map<std::filesystem::path, std::string>;

  struct Shard {
    std::string stamp;
    std::string sha256;
  };

  absl::Status ReadWeights(bool asked, ModelSource& source);
  absl::Status CheckShards(const std::filesystem::path& folder,
                           const std::vector<SourceFile>& files, bool asked);
  Stamps Restamp() const;

  const ModelLocation location_;
  Stamps read_;
  Stamps polled_;
  std::map<std::filesystem::path, Shard> shards_;  // the last whole set, with its index

  SourceConfig source_;
  Follower follower_;
  Follower::Found followed_;             // what Read last took
  std::optional<Follower::Found> next_;  // what Poll found for it
};

}  // namespace torchd
