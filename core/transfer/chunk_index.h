// Tells an uploader what the store has already.
#pragma once

#include <cstddef>
#include <deque>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"

#include "core/base/status.h"
#include "core/serving/model.h"

namespace torchd {

// Thread-safe. Reads a file once, and remembers the latest files' chunks.
class ChunkIndex {
 public:
  struct File {
    std::string model;
    std::string id;  // see StoredFile::id
    int bits = 0;
    std::string keys;  // as ChunkKeysOf gives them
  };

  // Offers the files of `max_versions` versions: the current one, and the newest others.
  explicit ChunkIndex(size_t max_versions) : max_versions_(max_versions) {}

  // All the files are cut into chunks in the same way. Blocks.
  std::vector<std::shared_ptr<const File>> FilesOf(const Model& model, bool with_modules);

  // Indexes the model's new files ahead of the next upload, if the model has been indexed before.
  // Blocks.
  void Refresh(const Model& model);

 private:
  absl::StatusOr<std::shared_ptr<const File>> Index(const Model& model, const StoredFile& file,
                                                    int bits);

  const size_t max_versions_;
  absl::Mutex mutex_;
  absl::CondVar read_;
  std::set<std::string> being_read_ ABSL_GUARDED_BY(mutex_);               // ids
  std::deque<std::shared_ptr<const File>> known_ ABSL_GUARDED_BY(mutex_);  // the oldest first
  size_t known_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace torchd
