#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "absl/status/statusor.h"

#include "core/serving/model_source.h"
#include "server/repository/discovery.h"

namespace torchd {

// Reads one model's files, and notices when they change. Not thread-safe.
class ModelFolder {
 public:
  explicit ModelFolder(ModelLocation location);

  const ModelLocation& location() const { return location_; }

  absl::StatusOr<ModelSource> Read();

  // Whether the files differ from those that Read last saw, and are as they were at the last poll:
  // a file that is still being written is left alone.
  bool Poll();

 private:
  // What stat says about each file, through any links; empty for one that is absent.
  using Stamps = std::map<std::filesystem::path, std::string>;

  // These add the path to those that are watched.
  bool Has(const std::filesystem::path& path);
  absl::StatusOr<SourceFile> Open(const std::filesystem::path& path);

  absl::Status ReadModule(ModelSource& source);
  absl::Status ReadConfig(ModelSource& source);
  absl::Status ExplainMissingModule() const;
  Stamps Restamp() const;

  const ModelLocation location_;
  Stamps read_;
  Stamps polled_;
};

}  // namespace torchd
