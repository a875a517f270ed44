// Byte sources built from other sources, which are read lazily.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "core/format/byte_source.h"

namespace torchd {

using SharedBytes = std::shared_ptr<const ByteSource>;

// REQUIRES: the range lies within `source`.
SharedBytes Slice(SharedBytes source, uint64_t offset, uint64_t size);

// Wraps `source` for a caller that needs a unique_ptr.
std::unique_ptr<ByteSource> Reopen(SharedBytes source);

SharedBytes Concatenate(std::vector<SharedBytes> pieces);

// Calls `make` at the first read, and caches the result until a read reaches its last byte.
// REQUIRES: `make` returns `size` bytes.
SharedBytes Deferred(uint64_t size, std::function<absl::StatusOr<std::string>()> make);

absl::StatusOr<bool> HaveSameBytes(const ByteSource& a, const ByteSource& b);

// OUT_OF_RANGE unless `count` bytes at `offset` lie within `source`.
absl::Status CheckRange(const ByteSource& source, uint64_t offset, uint64_t count);

}  // namespace torchd
