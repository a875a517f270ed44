#include "core/format/array_file.h"

#include <utility>

#include "absl/strings/match.h"

#include "core/base/status.h"
#include "core/format/array_json.h"
#include "core/format/npy.h"

namespace torchd {

bool IsArrayFileName(std::string_view name) {
  return absl::EndsWithIgnoreCase(name, ".npy") || absl::EndsWithIgnoreCase(name, ".json");
}

absl::StatusOr<Array> ArrayFromFileContents(std::string_view bytes, std::optional<DType> dtype) {
  if (bytes.starts_with(kNpyMagic)) {
    ABSL_ASSIGN_OR_RETURN(Array array, ArrayFromNpy(bytes));
    // NumPy gives whole numbers these dtypes by default.
    const DType saved = array.type.dtype;
    if (!dtype || *dtype == saved || (saved != DType::kI64 && saved != DType::kI32)) return array;
    return ConvertExactly(array, *dtype).value_or(std::move(array));
  }
  if (bytes.starts_with("PK\x03\x04")) {
    return InvalidArgument(
        "this is a zip archive (.npz or torch.save); save each input with numpy.save");
  }
  return ArrayFromJson(bytes, dtype);
}

}  // namespace torchd
