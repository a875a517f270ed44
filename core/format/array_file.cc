#include "core/format/array_file.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/match.h"

#include "core/format/array_json.h"
#include "core/format/npy.h"

namespace torchd {

bool IsArrayFileName(std::string_view name) {
  return absl::EndsWithIgnoreCase(name, ".npy") || absl::EndsWithIgnoreCase(name, ".json");
}

absl::StatusOr<Array> ArrayFromFileContents(std::string_view bytes, std::optional<DType> dtype) {
  if (bytes.starts_with(kNpyMagic)) {
    ABSL_ASSIGN_OR_RETURN(Array array, ArrayFromNpy(bytes));
    // These are what NumPy makes of whole numbers, unasked.
    const DType saved = array.type.dtype;
    if (!dtype || *dtype == saved || (saved != DType::kI64 && saved != DType::kI32)) return array;
    return ConvertExactly(array, *dtype).value_or(std::move(array));
  }
  if (bytes.starts_with("PK\x03\x04")) {
    return absl::InvalidArgumentError(
        "this is a zip archive (.npz or torch.save); save each input with numpy.save");
  }
  const bool little_endian = bytes.starts_with("\xff\xfe");
  if (!little_endian && !bytes.starts_with("\xfe\xff")) return ArrayFromJson(bytes, dtype);
  // UTF-16, as PowerShell's > writes. A tensor's JSON is all ASCII.
  std::string ascii;
  for (size_t i = 2; i + 1 < bytes.size(); i += 2) {
    const bool is_ascii = bytes[little_endian ? i + 1 : i] == 0;
    ascii += is_ascii ? bytes[little_endian ? i : i + 1] : '?';
  }
  return ArrayFromJson(ascii, dtype);
}

}  // namespace torchd
