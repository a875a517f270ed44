// Fast checksums. They detect damage and find candidates, but anyone can make two that are equal.
#pragma once

#include <cstdint>
#include <string_view>

namespace torchd {

// XXH3. Stored records hold these values.
uint64_t ChecksumOf(std::string_view bytes);

// The CRC-32 of zip and zlib. `before` is the CRC-32 of any bytes that precede these.
uint32_t Crc32Of(std::string_view bytes, uint32_t before = 0);

}  // namespace torchd
