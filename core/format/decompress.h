// Unpacks a file that gzip, bzip2 or xz has compressed.
#pragma once

#include <string>
#include <string_view>

#include "core/base/status.h"
#include "core/format/expansion.h"

namespace torchd {

// Counts the result against `expansion`. REQUIRES: `packed` is of FileKind::kCompressed.
absl::StatusOr<std::string> Decompress(std::string_view packed, Expansion& expansion);

}  // namespace torchd
