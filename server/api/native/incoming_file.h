// One file of an upload, put together from new bytes and ranges of stored files.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "core/base/status.h"
#include "core/format/arriving_file.h"
#include "core/loading/draft.h"

namespace torchd {

// While a file is nearly all new, it is written whole, and can be stored as it is. Otherwise only
// its new bytes are written. Not thread-safe.
class IncomingFile {
 public:
  // `arriving`, which may be null, grows for as long as the file is written whole.
  IncomingFile(std::unique_ptr<StagedBlob> blob, std::shared_ptr<ArrivingFile> arriving)
      : blob_(std::move(blob)), arriving_(std::move(arriving)) {}

  absl::Status Append(std::string_view bytes);
  absl::Status AppendStored(const SharedBytes& range);
  // REQUIRES: no other call follows.
  absl::StatusOr<ModelFile> Finish();

 private:
  void ShowProgress();
  void StopShowingProgress();

  std::shared_ptr<StagedBlob> blob_;
  std::shared_ptr<ArrivingFile> arriving_;
  uint64_t shown_ = 0;   // the bytes that `arriving_` has
  uint64_t copied_ = 0;  // the bytes of `blob_` that came from stored files
  // The ranges that were not copied, each with the size of `blob_` when it came.
  std::vector<std::pair<uint64_t, SharedBytes>> ranges_;
  std::optional<Sha256> hash_;  // set once `blob_` is no longer the whole file
};

}  // namespace torchd
