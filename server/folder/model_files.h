// What the files of a model folder mean, whether they are on disk or came in an upload.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "server/config/config_yaml.h"
#include "server/folder/contents.h"

namespace torchd {

// Names are relative to the folder.
class ModelFiles {
 public:
  virtual ~ModelFiles() = default;

  virtual bool Has(const std::string& name) = 0;
  virtual absl::StatusOr<ModelFile> Open(const std::string& name) = 0;
};

// Reads the files that make up a config, and keeps their digests.
class ConfigReader {
 public:
  explicit ConfigReader(ModelFiles& files) : files_(files) {}

  absl::StatusOr<std::string> operator()(const std::string& name);

  // Fills in the config and its digest, with or without a torchd.yaml.
  absl::Status ReadYaml(const ConfigBase& base, FolderContents& source);

 private:
  ModelFiles& files_;
  std::string digests_;
};

// Fills in the module and the config. `place` says where the files are, for errors.
absl::Status ReadModuleAndConfig(ModelFiles& files, const std::string& place,
                                 FolderContents& source);

// The file `name`, and after it its shards if it is an index.
absl::StatusOr<std::vector<ModelFile>> ReadCheckpoint(ModelFiles& files, const std::string& name);

absl::StatusOr<FolderContents> ReadUploadedModel(const std::vector<ModelFile>& upload);

// A config that comes in a call must not make the daemon read its own disk. A bucket may hold any
// model's weights, so only a caller who may have them all can name one.
absl::Status CheckSentConfig(const ModelConfig& config, bool may_name_bucket);

}  // namespace torchd
