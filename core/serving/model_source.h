// What a model folder holds, and what of it is new.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"

#include "core/format/byte_source.h"
#include "core/serving/loader.h"
#include "core/serving/model_config.h"
#include "core/store/store.h"

namespace torchd {

struct SourceFile {
  std::string name;
  std::string sha256;
  std::shared_ptr<const ByteSource> bytes;
};

struct ModelSource {
  std::string module_kind;
  SourceFile module;
  std::optional<SourceFile> checkpoint;
  ModelConfig config;
  std::string config_digest;  // of the files that `config` was read from
};

// Lays over `draft` the parts of `source` that changed since `seen`, and updates `seen`. A changed
// module brings the folder's weights with it. A checkpoint that is gone is no change: savers delete
// the old file before they write the new one.
absl::Status ApplyChangedParts(const ModelSource& source, FolderDigests& seen, Store& store,
                               Draft& draft);

absl::Status ApplyConfig(const ModelConfig& config, Store& store, Draft& draft);

void ApplyCheckpoint(std::unique_ptr<StagedBlob> checkpoint, Draft& draft);

}  // namespace torchd
