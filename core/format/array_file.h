#pragma once

#include <optional>
#include <string_view>

#include "core/base/status.h"
#include "core/format/array.h"

namespace torchd {

bool IsArrayFileName(std::string_view name);
bool IsImageFileName(std::string_view name);

// A file's bytes as a U8 tensor, which is how an image is sent.
inline Array AsByteArray(std::string bytes) {
  const int64_t size = std::ssize(bytes);
  return {{DType::kU8, {size}}, std::move(bytes)};
}

// Reads a .npy or a JSON file, told apart by content. `dtype` is as for ArrayFromJson. A .npy file
// keeps its own dtype, except that I32 or I64 is converted to `dtype` if no value changes.
absl::StatusOr<Array> ArrayFromFileContents(std::string_view bytes, std::optional<DType> dtype);

}  // namespace torchd
