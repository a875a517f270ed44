// Bytes that can be read at any offset: a file, a stored blob, a string.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace torchd {

// Thread-safe.
class ByteSource {
 public:
  virtual ~ByteSource() = default;

  virtual uint64_t size() const = 0;

  // Fills all of `out`, or fails.
  virtual absl::Status ReadAt(uint64_t offset, std::span<char> out) const = 0;

  struct Origin {
    const ByteSource* source;  // lives as long as the source that was traced
    uint64_t offset;
    uint64_t size;
  };
  // Appends where a range's bytes come from, looking through slices and concatenations.
  // REQUIRES: the range lies within this source.
  virtual void Trace(uint64_t offset, uint64_t size, std::vector<Origin>& origins) const {
    origins.push_back({this, offset, size});
  }
};

// Opens a regular file, following links. size() is the file's size at the time of this call.
absl::StatusOr<std::unique_ptr<ByteSource>> OpenFile(const std::filesystem::path& path);

// The first `size` bytes of an open file. Takes ownership of `descriptor`. `path` is for errors.
std::unique_ptr<ByteSource> DescriptorSource(int descriptor, uint64_t size,
                                             const std::filesystem::path& path);

std::unique_ptr<ByteSource> StringSource(std::string bytes);

absl::StatusOr<std::string> ReadAll(const ByteSource& source);
absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path);

// Passes the whole source to `consume`, in order, in pieces of at most kChunkSize.
inline constexpr size_t kChunkSize = size_t{1} << 20U;
absl::Status ForEachChunk(const ByteSource& source,
                          absl::FunctionRef<absl::Status(std::string_view)> consume);

// "cannot `action` '`path`': <errno's text>"
absl::Status FileError(std::string_view action, const std::filesystem::path& path);

// Writes all of `bytes` to a descriptor; `path` is for the error.
absl::Status WriteFully(int descriptor, std::string_view bytes, const std::filesystem::path& path);

}  // namespace torchd
