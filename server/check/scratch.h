#pragma once

#include <filesystem>

namespace torchd {

// A temporary folder that is removed, with its contents, on destruction.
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

// Sets $TMPDIR to `folder`, and removes the folder if SIGINT, SIGTERM or SIGPIPE ends the process.
// REQUIRES: the process has no other thread yet.
void KeepTemporaryFilesIn(const ScratchFolder& folder);

}  // namespace torchd
