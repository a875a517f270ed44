// What the files of a model folder mean, whether they are on disk or came in an upload.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "core/serving/model_source.h"

namespace torchd {

// Names are relative to the folder.
class ModelFiles {
 public:
  virtual ~ModelFiles() = default;

  virtual bool Has(const std::string& name) = 0;
  virtual absl::StatusOr<SourceFile> Open(const std::string& name) = 0;
};

// Fills in the module and the config. `place` says where the files are, for errors.
absl::Status ReadModuleAndConfig(ModelFiles& files, const std::string& place, ModelSource& source);

// The file `name`, and after it its shards if it is an index.
absl::StatusOr<std::vector<SourceFile>> ReadCheckpoint(ModelFiles& files, const std::string& name);

absl::StatusOr<ModelSource> ReadUploadedModel(const std::vector<SourceFile>& upload);

// A config that comes in a call must not make the daemon read its own disk.
absl::Status CheckSentConfig(const ModelConfig& config);

}  // namespace torchd
