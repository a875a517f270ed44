// Finds the models under the daemon's PATH arguments.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace torchd {

struct ModelLocation {
  std::string name;
  std::filesystem::path path;  // a model folder, or a lone module file
  bool is_folder = true;
};

// `path` is a folder of model folders, one model folder, or one module file. One of kModuleFiles
// stands for its folder. Folders that hold nothing of a model's are passed over.
absl::StatusOr<std::vector<ModelLocation>> FindModels(const std::filesystem::path& path);

}  // namespace torchd
