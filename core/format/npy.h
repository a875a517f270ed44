#pragma once

#include <string_view>

#include "absl/status/statusor.h"

#include "core/format/array.h"

namespace torchd {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

// Reads an array of numbers or booleans, in either byte order and either memory order.
absl::StatusOr<Array> ArrayFromNpy(std::string_view bytes);

}  // namespace torchd
