// Reads a folder that torch.distributed.checkpoint has saved, as data only.
#pragma once

#include <span>

#include "absl/functional/function_ref.h"

#include "core/base/status.h"
#include "core/format/contents.h"
#include "core/format/shards.h"

namespace torchd {

// `open` reads what torch.save wrote. May throw.
absl::StatusOr<Contents> OpenDistributed(
    const ByteSource& index, std::span<const NamedBytes> files,
    absl::FunctionRef<absl::StatusOr<Contents>(const NamedBytes&)> open);

}  // namespace torchd
