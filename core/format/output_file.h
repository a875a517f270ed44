#pragma once

#include <filesystem>
#include <memory>
#include <string_view>

#include "core/base/status.h"

namespace torchd {

// A file that appears whole or not at all. A pipe or a device is written directly.
class OutputFile {
 public:
  static absl::StatusOr<std::unique_ptr<OutputFile>> Create(const std::filesystem::path& path);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  absl::Status Append(std::string_view bytes);
  absl::Status Commit();

 private:
  OutputFile() = default;

  std::filesystem::path path_;
  std::filesystem::path temporary_;  // empty if there is none to remove
  int descriptor_ = -1;
};

}  // namespace torchd
