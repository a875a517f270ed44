#pragma once

#include <optional>
#include <string_view>

#include "core/base/status.h"
#include "core/format/array.h"

namespace torchd {

bool IsArrayFileName(std::string_view name);

// Reads a .npy or a JSON file, told apart by content. `dtype` is as for ArrayFromJson. A .npy file
// keeps its own dtype, except that I32 or I64 is converted to `dtype` if no value changes.
absl::StatusOr<Array> ArrayFromFileContents(std::string_view bytes, std::optional<DType> dtype);

}  // namespace torchd
