// A version's files, its structure, and its difference from another version. All of these functions
// block, and take 0 for the current version.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/base/status.h"
#include "core/format/model_layout.h"
#include "core/serving/model.h"

namespace torchd {

struct Download {
  VersionRecord record;
  std::vector<ModelFile> files;  // `sha256` is empty for a file that is generated as it is read
  Pins::Pin pin;
};

struct DownloadOptions {
  bool fitted = false;  // one safetensors file, with the module's names and dtypes
  // Patterns; if any, one safetensors file with the matching tensors.
  std::vector<std::string> tensors;
  // Of the folder that the weights are for. The download is refused if they are of another model.
  DescribingFiles files_beside;
  bool with_assets = false;
  std::vector<std::string> names_beside;  // in that folder, for `with_assets`
};

// Without options, gives the checkpoint's original files.
absl::StatusOr<Download> OpenStateDict(const Model& model, int64_t number,
                                       const DownloadOptions& options = {});

// A file of any of the model's versions, by its SHA-256 or its StoredFile::id. Use it only to make
// a file whose own SHA-256 is checked.
absl::StatusOr<SharedBytes> OpenStoredFile(const Model& model, const std::string& digest);

absl::StatusOr<Download> ExportModule(const Model& model, int64_t number);

absl::StatusOr<VersionDiff> DiffVersions(const Model& model, int64_t before, int64_t after);

struct ModuleReport {
  VersionRecord record;
  Inspection inspection;
  std::vector<TensorSpec> tensors;
};

absl::StatusOr<ModuleReport> InspectModule(const Model& model, int64_t number);

}  // namespace torchd
