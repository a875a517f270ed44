#pragma once

#include <filesystem>

namespace torchd {

// Removed, with all that is in it, when this is destroyed.
class ScratchFolder {
 public:
  // Throws if it cannot be made.
  ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

// Makes `folder` the place of all the process's temporary files, and has SIGINT and SIGTERM remove
// it before they end the process. REQUIRES: the process has no other thread yet.
void KeepTemporaryFilesIn(const ScratchFolder& folder);

}  // namespace torchd
