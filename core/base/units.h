// Sizes and times, as people type them.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "absl/time/time.h"

namespace torchd {

// "64MB" and "64M" are decimal, "64MiB" and "64Mi" binary, and a bare number is bytes. Letter case
// and spaces do not matter.
std::optional<uint64_t> ParseSize(std::string_view text);

// "5ms", "1.5 s", "10 minutes", "1h30m", "30d". Only 0 needs no unit.
std::optional<absl::Duration> ParseTime(std::string_view text);

}  // namespace torchd
