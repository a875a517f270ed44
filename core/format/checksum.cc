#include "core/format/checksum.h"

#define XXH_INLINE_ALL
#include <libdeflate.h>
#include <xxhash.h>

namespace torchd {

uint64_t ChecksumOf(std::string_view bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

uint32_t Crc32Of(std::string_view bytes, uint32_t before) {
  return libdeflate_crc32(before, bytes.data(), bytes.size());
}

}  // namespace torchd
