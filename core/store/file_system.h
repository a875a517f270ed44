// The one seam for the local store's I/O, so that a test can fail any call.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/status.h"
#include "core/format/byte_source.h"

namespace torchd {

class WritableFile {
 public:
  virtual ~WritableFile() = default;

  virtual absl::Status Append(std::string_view bytes) = 0;
  // May start the work of Sync in the background. Sync must still be called.
  virtual void StartSync() {}
  virtual absl::Status Sync() = 0;
};

// Held until it is destroyed or the process ends.
class FileLock {
 public:
  virtual ~FileLock() = default;
};

// The real file system. Only the process's user can access what it creates. Thread-safe.
class FileSystem {
 public:
  using Path = std::filesystem::path;
  enum class Mode : uint8_t { kTruncate, kAppend };

  virtual ~FileSystem() = default;

  virtual absl::StatusOr<std::unique_ptr<WritableFile>> OpenForWriting(const Path& path, Mode mode);
  virtual absl::StatusOr<std::unique_ptr<ByteSource>> OpenForReading(const Path& path);
  virtual absl::Status Rename(const Path& from, const Path& to);
  virtual absl::Status Remove(const Path& path);
  virtual absl::Status CreateFolders(const Path& path);
  virtual absl::Status SyncFolder(const Path& path);
  virtual absl::StatusOr<std::vector<std::string>> List(const Path& folder);

  // UNAVAILABLE if the lock is held.
  virtual absl::StatusOr<std::unique_ptr<FileLock>> Lock(const Path& path);
};

}  // namespace torchd
