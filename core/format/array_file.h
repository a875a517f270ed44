#pragma once

#include <optional>
#include <string_view>

#include "absl/status/statusor.h"

#include "core/format/array.h"

namespace torchd {

// Whether `name` ends like a file that ArrayFromFileContents reads.
bool IsArrayFileName(std::string_view name);

// Reads a .npy or a JSON file, told apart by content. `dtype` is as for ArrayFromJson. A .npy
// file keeps its own, unless that is I32 or I64 and `dtype` holds each of its values exactly.
absl::StatusOr<Array> ArrayFromFileContents(std::string_view bytes, std::optional<DType> dtype);

}  // namespace torchd
