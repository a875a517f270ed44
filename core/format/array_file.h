#pragma once

#include <optional>
#include <string_view>

#include "absl/status/statusor.h"

#include "core/format/array.h"

namespace torchd {

// Whether `name` ends like a file that ArrayFromFileContents reads.
bool IsArrayFileName(std::string_view name);

// Reads a .npy or a JSON file, told apart by content. `json_dtype` is as for ArrayFromJson.
absl::StatusOr<Array> ArrayFromFileContents(std::string_view bytes,
                                            std::optional<DType> json_dtype);

}  // namespace torchd
