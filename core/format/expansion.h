// Limits decompression bombs: compression, ties and zero strides let a few bytes stand for many.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/base/status.h"
#include "core/base/text.h"

namespace torchd {

inline uint64_t MaxExpansionOf(uint64_t file_size) {
  return 200 * std::max(file_size, uint64_t{1} << 20U);
}

// Adds up the unpacked sizes of an archive's members, and refuses a total above MaxExpansionOf.
class Expansion {
 public:
  explicit Expansion(uint64_t file_size) : limit_(MaxExpansionOf(file_size)) {}

  absl::Status Add(uint64_t size) {
    if (size > limit_ - total_) {
      return InvalidArgument("the archive expands to over ", HumanBytes(limit_),
                             "; do not compress it");
    }
    total_ += size;
    return absl::OkStatus();
  }

 private:
  const uint64_t limit_;
  uint64_t total_ = 0;
};

}  // namespace torchd
