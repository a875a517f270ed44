// Byte sources that are made of others, and read those only when they are read themselves.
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

// The same bytes, for one who wants to own them.
std::unique_ptr<ByteSource> Reopen(SharedBytes source);

SharedBytes Concatenate(std::vector<SharedBytes> pieces);

// Bytes that can only be made all at once. They are kept from the first read until one reaches
// their end. REQUIRES: `make` gives `size` bytes.
SharedBytes Deferred(uint64_t size, std::function<absl::StatusOr<std::string>()> make);

// OUT_OF_RANGE unless `count` bytes at `offset` lie within `source`.
absl::Status CheckRange(const ByteSource& source, uint64_t offset, uint64_t count);

}  // namespace torchd
