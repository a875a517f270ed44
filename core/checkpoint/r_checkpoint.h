// Reads what R's torch_save wrote before its serialization version 3: an RDS file, in which each
// tensor is an archive of LibTorch's.
#pragma once

#include "core/base/status.h"
#include "core/format/contents.h"

namespace torchd {

// `file` may be compressed. May throw.
absl::StatusOr<Contents> ReadOldRCheckpoint(const SharedBytes& file);

}  // namespace torchd
