// Finds the parts of a new file that the model's stored files have already.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"

#include "core/base/status.h"
#include "core/format/derived_source.h"
#include "core/store/records.h"
#include "core/store/store.h"

namespace torchd {

// The extents of some stored files, by their checksums. Not thread-safe.
class ExtentIndex {
 public:
  // Files that are added earlier are preferred. `open` is called at most once, and only if needed.
  void Add(std::vector<Extent> extents, std::function<absl::StatusOr<SharedBytes>()> open);

  // Whether this very extent is in one of the files.
  bool Has(const Extent& extent) const;

  // An extent that has these bytes. The bytes are compared, so a damaged extent is never given.
  // Among equal extents, such as zeros, the one at `position` in its file is preferred.
  std::optional<Extent> Find(std::string_view bytes, uint64_t checksum, size_t position);

  // Whether Find has met an extent that could not be read.
  bool found_damage() const { return found_damage_; }

 private:
  struct File {
    std::vector<Extent> extents;
    std::vector<uint64_t> starts;
    std::function<absl::StatusOr<SharedBytes>()> open;
    SharedBytes bytes;
  };
  struct Entry {
    File* file;
    size_t position;
  };

  std::deque<File> files_;
  absl::flat_hash_map<std::pair<uint64_t, uint64_t>, std::vector<Entry>> by_size_and_checksum_;
  std::string buffer_;
  bool found_damage_ = false;
};

// For each piece of a file, the stored extent that has its bytes. A piece that none has names no
// blob, and keeps its offset in the file.
absl::StatusOr<std::vector<Extent>> MatchPieces(const SharedBytes& file, ExtentIndex& index);

// Whether the pieces share enough. If few do, an old blob would be kept for next to nothing.
bool IsWorthComposing(std::span<const Extent> pieces);

// Copies the pieces that name no blob from `file` to `blob`, finishes it, and makes them name it.
absl::Status CopyNewPieces(const ByteSource& file, std::span<Extent> pieces, StagedBlob& blob);

}  // namespace torchd
