// The safetensors header: a little-endian u64 N, then N bytes of JSON. The data follows it.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "core/format/byte_source.h"
#include "core/format/dtype.h"

namespace torchd {

using Metadata = std::map<std::string, std::string>;

struct SafetensorsEntry {
  std::string name;
  TensorType type;
  uint64_t offset = 0;  // from the start of the file
  uint64_t size = 0;
};

struct SafetensorsHeader {
  std::vector<SafetensorsEntry> entries;  // in the order of their data
  Metadata metadata;
};

// Reads the header, and checks that its entries cover the rest of the file with no gap or overlap.
// If the file has another format, the error names that format.
absl::StatusOr<SafetensorsHeader> ReadSafetensorsHeader(const ByteSource& source);

// Returns the bytes that precede the tensors' data. Unless `keep_order` is set, first sorts
// `header`'s entries as the safetensors library does. Ignores their offsets and sizes.
absl::StatusOr<std::string> LayOutSafetensors(SafetensorsHeader& header, bool keep_order);

}  // namespace torchd
