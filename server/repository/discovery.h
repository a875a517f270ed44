// Finds the models under the daemon's PATH arguments.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/status.h"

namespace torchd {

inline constexpr std::string_view kWhatAModelIs =
    "a model is a folder that holds a model.pt, a model.pt2, a config.json, or Triton's "
    "config.pbtxt";

struct ModelLocation {
  std::string name;
  std::filesystem::path path;  // a model folder, or a lone module file
  bool is_folder = true;
};

// `path` is a folder of model folders, one model folder, or one module file. A file in
// kModuleFiles, or a config.pbtxt, stands for its folder. Folders with no model files are skipped.
absl::StatusOr<std::vector<ModelLocation>> FindModels(const std::filesystem::path& path);

}  // namespace torchd
