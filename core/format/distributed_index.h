// The index of a folder that torch.distributed.checkpoint has saved.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/base/status.h"
#include "core/format/byte_source.h"
#include "core/format/dtype.h"

namespace torchd {

inline constexpr const char* kDistributedIndex = ".metadata";

inline constexpr const char* kHowToJoinDistributed =
    "`python -m torch.distributed.checkpoint.format_utils dcp_to_torch FOLDER FILE` makes one file "
    "of it";

// One value of the saved state dict.
struct DistributedValue {
  // A range of a file, which holds what torch.save wrote for a block of the tensor.
  struct Chunk {
    std::string file;
    uint64_t offset = 0;
    uint64_t size = 0;
    Shape corner;  // where the block starts in the tensor
  };

  std::vector<std::string> path;  // its keys in the nested dicts
  std::optional<Shape> shape;     // absent if it is not a tensor; it then has one chunk
  std::vector<Chunk> chunks;
};

// By the values' dotted names.
absl::StatusOr<std::map<std::string, DistributedValue>> ReadDistributedIndex(
    const ByteSource& file);

}  // namespace torchd
