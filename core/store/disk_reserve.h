// Room on the disk that the local store keeps for the commits that add no files, such as a rollback
// or a delete, so that they succeed on a full disk. Internal to core/store.
#pragma once

#include <utility>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"

#include "core/store/file_system.h"

namespace torchd {

// It comes in pieces, as whatever filled the disk may take the room that one leaves. Thread-safe.
// REQUIRES: `files` outlives it.
class DiskReserve {
 public:
  DiskReserve(FileSystem& files, FileSystem::Path folder)
      : files_(files), folder_(std::move(folder)) {}

  // Writes the pieces that are missing.
  absl::Status Fill();

  // Frees a piece. False if none is left.
  bool Spend();

 private:
  FileSystem& files_;
  const FileSystem::Path folder_;
  absl::Mutex mutex_;
};

}  // namespace torchd
