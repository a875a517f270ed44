// Disk space that the local store reserves so that commits which add no files, such as a rollback
// or a delete, succeed on a full disk. Internal to core/store.
#pragma once

#include <utility>

#include "absl/synchronization/mutex.h"

#include "core/base/status.h"
#include "core/store/file_system.h"

namespace torchd {

// The reserve is several files, because whatever filled the disk may take the space that freeing
// one of them leaves. Thread-safe. REQUIRES: `files` outlives this object.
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
