#include "core/format/decompress.h"

#include <bzlib.h>
#include <lzma.h>
#include <zlib.h>

#include <algorithm>

#include "absl/cleanup/cleanup.h"

#include "core/format/byte_source.h"

namespace torchd {
namespace {

constexpr uint64_t kMaxXzMemory = uint64_t{1} << 30U;

// The three libraries' streams have the same members. `step` returns the library's code.
template <typename Stream>
absl::StatusOr<std::string> Drain(Stream& stream, std::string_view packed, Expansion& expansion,
                                  auto step, int more, int end) {
  std::string unpacked;
  while (true) {
    const size_t offered = std::min(packed.size(), kChunkSize);
    unpacked.resize(unpacked.size() + kChunkSize);
    stream.next_in = reinterpret_cast<decltype(stream.next_in)>(const_cast<char*>(packed.data()));
    stream.avail_in = offered;
    stream.next_out =
        reinterpret_cast<decltype(stream.next_out)>(&unpacked[unpacked.size() - kChunkSize]);
    stream.avail_out = kChunkSize;
    const int code = step();
    packed.remove_prefix(offered - stream.avail_in);
    unpacked.resize(unpacked.size() - stream.avail_out);
    ABSL_RETURN_IF_ERROR(expansion.Add(kChunkSize - stream.avail_out));
    if (code == end) return unpacked;
    if (code != more || (offered == 0 && stream.avail_out == kChunkSize))
      return InvalidArgument("the compressed file is truncated or damaged");
  }
}

}  // namespace

absl::StatusOr<std::string> Decompress(std::string_view packed, Expansion& expansion) {
  if (packed.starts_with("BZh")) {
    bz_stream stream{};
    if (BZ2_bzDecompressInit(&stream, 0, 0) != BZ_OK) return ResourceExhausted("out of memory");
    const absl::Cleanup finish = [&] { BZ2_bzDecompressEnd(&stream); };
    return Drain(
        stream, packed, expansion, [&] { return BZ2_bzDecompress(&stream); }, BZ_OK, BZ_STREAM_END);
  }
  if (packed.starts_with('\xfd')) {
    lzma_stream stream{};
    if (lzma_stream_decoder(&stream, kMaxXzMemory, 0) != LZMA_OK)
      return ResourceExhausted("out of memory");
    const absl::Cleanup finish = [&] { lzma_end(&stream); };
    return Drain(
        stream, packed, expansion, [&] { return lzma_code(&stream, LZMA_RUN); }, LZMA_OK,
        LZMA_STREAM_END);
  }
  z_stream stream{};
  if (inflateInit2(&stream, MAX_WBITS + 16) != Z_OK) return ResourceExhausted("out of memory");
  const absl::Cleanup finish = [&] { inflateEnd(&stream); };
  return Drain(
      stream, packed, expansion, [&] { return inflate(&stream, Z_NO_FLUSH); }, Z_OK, Z_STREAM_END);
}

}  // namespace torchd
