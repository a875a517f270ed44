// What the files of a model folder mean, whether they are on disk or came in an upload.
#pragma once

#include <string>
#include <vector>

#include "core/base/status.h"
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
  absl::Status ReadYaml(const ModelConfig& base, FolderContents& source);

 private:
  ModelFiles& files_;
  std::string digests_;
};

// Fills in the module, the assets and the config. `place` says where the files are, for errors.
absl::Status ReadModuleAndConfig(ModelFiles& files, const std::string& place,
                                 FolderContents& source);

// The file `name`, followed by its shards if the file is an index.
absl::StatusOr<std::vector<ModelFile>> ReadCheckpoint(ModelFiles& files, const std::string& name);

// Appends the weights of a sentence model's steps after its encoder.
absl::Status ReadStepWeights(ModelFiles& files, std::vector<ModelFile>& checkpoint);

// Appends the files of the adapter, if there is one.
absl::Status ReadAdapter(ModelFiles& files, std::vector<ModelFile>& checkpoint);

absl::Status ReadAssets(ModelFiles& files, std::vector<ModelFile>& assets);

absl::StatusOr<FolderContents> ReadUploadedModel(const std::vector<ModelFile>& upload);

// Validates a config that came in a call. Its `source` must not be on the daemon's disk. A bucket
// may hold any model's weights, so `may_name_bucket` is only for an admin of all models.
absl::Status CheckSentConfig(const ModelConfig& config, bool may_name_bucket);

}  // namespace torchd
