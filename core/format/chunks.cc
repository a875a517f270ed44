#include "core/format/chunks.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "core/format/checksum.h"

namespace torchd {
namespace {

// Only this byte can start a chunk, as searching for one byte is fast both here and in NumPy.
constexpr char kAnchor = 5;
constexpr uint64_t kMultiplier = 0x9e3779b97f4a7c15;
constexpr size_t kHeadSize = 256;

std::string BytesOfWord(uint32_t word) {
  const auto bytes = std::bit_cast<std::array<char, sizeof(word)>>(word);
  return {bytes.begin(), bytes.end()};
}

// CRC-32 is the only fast checksum that Python's standard library also has.
std::string CrcBytesOf(std::string_view bytes) { return BytesOfWord(Crc32Of(bytes)); }

size_t CutByContent(std::string_view window, unsigned bits) {
  const uint64_t threshold = uint64_t{1} << (72 - bits);
  for (size_t at = window.find(kAnchor, size_t{1} << (bits - 2));
       at != std::string_view::npos && at + 8 <= window.size(); at = window.find(kAnchor, at + 1)) {
    uint64_t word = 0;
    std::memcpy(&word, &window[at], sizeof(word));
    if (word * kMultiplier < threshold) return at;
  }
  return window.size();
}

// The size of the first chunk in `window`, which has the maximum chunk size. A zip entry's header
// is a chunk of its own, because torch.save puts the checkpoint's file name in every header.
size_t FirstCut(std::string_view window, unsigned bits) {
  constexpr std::string_view kZipEntry = "PK\3\4";
  constexpr size_t kFixedPart = 30;  // ends with the lengths of the name and the extra field
  if (window.starts_with(kZipEntry) && window.size() >= kFixedPart) {
    std::array<uint16_t, 2> sizes{};
    std::memcpy(sizes.data(), &window[kFixedPart - sizeof(sizes)], sizeof(sizes));
    return std::min(kFixedPart + sizes[0] + sizes[1], window.size());
  }
  const size_t cut = CutByContent(window, bits);
  return std::min(window.substr(0, cut).find(kZipEntry, 1), cut);
}

}  // namespace

int ChunkBitsFor(uint64_t file_size) {
  return std::clamp(std::bit_width(file_size) - 16, kMinChunkBits, kMaxChunkBits);
}

absl::Status ForEachCutChunk(const ByteSource& file, int bits,
                             absl::FunctionRef<absl::Status(std::string_view)> consume) {
  const size_t largest = size_t{8} << static_cast<unsigned>(bits);
  std::string buffer;
  for (uint64_t offset = 0; offset < file.size();) {
    buffer.resize(std::min<uint64_t>(8 * largest, file.size() - offset));
    ABSL_RETURN_IF_ERROR(file.ReadAt(offset, buffer));
    const size_t needed = offset + buffer.size() == file.size() ? 1 : largest;
    for (std::string_view rest = buffer; rest.size() >= needed;) {
      const size_t size = FirstCut(rest.substr(0, largest), bits);
      ABSL_RETURN_IF_ERROR(consume(rest.substr(0, size)));
      rest.remove_prefix(size);
      offset += size;
    }
  }
  return absl::OkStatus();
}

std::string ChunkKeyStart(std::string_view chunk) {
  return BytesOfWord(chunk.size()) + CrcBytesOf(chunk.substr(0, kHeadSize));
}

std::string ChunkKey(std::string_view chunk) { return ChunkKeyStart(chunk) + CrcBytesOf(chunk); }

uint32_t ChunkSizeIn(std::string_view key) {
  uint32_t size = 0;
  std::memcpy(&size, key.data(), std::min(sizeof(size), key.size()));
  return size;
}

absl::StatusOr<std::string> ChunkKeysOf(const ByteSource& file, int bits, size_t max_size) {
  std::string keys;
  absl::Status read = ForEachCutChunk(file, bits, [&](std::string_view chunk) {
    if (keys.size() + kChunkKeySize > max_size) return absl::CancelledError();
    keys += ChunkKey(chunk);
    return absl::OkStatus();
  });
  if (!read.ok() && !absl::IsCancelled(read)) return read;
  return keys;
}

}  // namespace torchd
