// A model's folder as Triton lays it out: a config.pbtxt, and a numbered folder for each version.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "core/base/status.h"
#include "server/folder/model_files.h"

namespace torchd {

// As in Triton, a name that starts with 0 is not a version number.
std::optional<int64_t> VersionNumberIn(std::string_view folder_name);

// The numbers of the version folders; nullopt for an ordinary model folder.
std::optional<std::set<int64_t>> TritonVersionsIn(const std::filesystem::path& folder,
                                                  ModelFiles& files);

// One numbered folder that cannot be read does not fail the others.
absl::Status ReadTritonFolder(ModelFiles& files, const std::string& model,
                              const std::set<int64_t>& numbers, FolderContents& contents);

}  // namespace torchd
