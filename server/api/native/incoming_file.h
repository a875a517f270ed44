// One file of an upload, put together from new bytes and ranges of stored files.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "core/base/status.h"
#include "core/loading/draft.h"

namespace torchd {

// While a file is nearly all new, it is written whole, and can be stored as it is. Otherwise only
// its new bytes are written. Not thread-safe.
class IncomingFile {
 public:
  explicit IncomingFile(std::unique_ptr<StagedBlob> blob) : blob_(std::move(blob)) {}

  absl::Status Append(std::string_view bytes);
  absl::Status AppendStored(const SharedBytes& range);
  // REQUIRES: no other call follows.
  absl::StatusOr<ModelFile> Finish();

 private:
  std::shared_ptr<StagedBlob> blob_;
  uint64_t copied_ = 0;  // the bytes of `blob_` that came from stored files
  // The ranges that were not copied, each with the size of `blob_` when it came.
  std::vector<std::pair<uint64_t, SharedBytes>> ranges_;
  std::optional<Sha256> hash_;  // set once `blob_` is no longer the whole file
};

}  // namespace torchd
