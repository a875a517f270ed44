// Opens a checkpoint of any format that torchd reads, going by its bytes and not its name.
#pragma once

#include <span>

#include "core/base/status.h"
#include "core/format/contents.h"
#include "core/format/shards.h"

namespace torchd {

// `files` are one file, or an index and its shards in any order. The weights of a sentence model's
// steps may follow, and their tensors are named after their folders, as in "2_Dense.linear.bias".
// Errors name the file.
absl::StatusOr<Contents> OpenCheckpoint(std::span<const NamedBytes> files);

}  // namespace torchd
