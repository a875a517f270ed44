// Content-defined chunking: two similar files share most of their chunks, whatever their format and
// even if data has moved. admin.proto specifies the rule.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"

#include "core/base/status.h"
#include "core/format/byte_source.h"

namespace torchd {

inline constexpr int kMinChunkBits = 14;
inline constexpr int kMaxChunkBits = 22;

// A key is a chunk's size, a CRC of its first bytes (these two are the cheap "start"), and its CRC.
inline constexpr size_t kChunkKeySize = 12;
inline constexpr size_t kChunkKeyStartSize = 8;

// Chunks average about 2^bits bytes. The result keeps a file to about 65,000 chunks.
int ChunkBitsFor(uint64_t file_size);

// REQUIRES: `bits` is from kMinChunkBits to kMaxChunkBits.
absl::Status ForEachCutChunk(const ByteSource& file, int bits,
                             absl::FunctionRef<absl::Status(std::string_view)> consume);

std::string ChunkKeyStart(std::string_view chunk);
std::string ChunkKey(std::string_view chunk);
uint32_t ChunkSizeIn(std::string_view key);

// The keys of the file's chunks in order, as many as fit in `max_size` bytes.
absl::StatusOr<std::string> ChunkKeysOf(const ByteSource& file, int bits, size_t max_size);

}  // namespace torchd
