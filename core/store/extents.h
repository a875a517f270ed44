// Files as lists of extents: cutting a file into them, and reading one back.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "core/base/status.h"
#include "core/format/derived_source.h"
#include "core/store/records.h"

namespace torchd {

// A smaller file is one extent, and is stored whole.
inline constexpr uint64_t kSmallestSharedFile = uint64_t{512} << 10U;

// The sizes of the pieces of `size` bytes, such as one tensor's.
std::vector<uint64_t> PiecesOf(uint64_t size);

// The sizes of a file's pieces. Each tensor starts a piece, so a tensor has the same pieces
// wherever it lies, and whatever the file's format.
std::vector<uint64_t> CutIntoPieces(const SharedBytes& file);

// What one reading of a file finds. The extents are the file's pieces, and name no blob.
struct Survey {
  std::string sha256;
  std::vector<Extent> extents;
};
absl::StatusOr<Survey> SurveyOf(const SharedBytes& file);

// Joins `parts`, which have the bytes of `extents`. A read checks each extent that it touches, and
// gives `mismatch` if one has changed.
SharedBytes JoinExtents(std::vector<Extent> extents, std::vector<SharedBytes> parts,
                        absl::Status mismatch);
// The same for extents that are all of `file`, in order.
SharedBytes CheckedAgainst(std::vector<Extent> extents, const SharedBytes& file,
                           absl::Status mismatch);

// These two look through slices and concatenations for the results of JoinExtents.

// The extent that is exactly this range of `source`; null if there is none.
const Extent* ExtentAt(const ByteSource& source, uint64_t offset, uint64_t size);
// Names the blobs' ranges that hold `source`; empty if some of it is in no blob. Sources with the
// same place have the same bytes.
std::string PlaceOf(const ByteSource& source);

}  // namespace torchd
