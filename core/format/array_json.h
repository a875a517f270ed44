// Tensors as JSON. NaN and the infinities are the strings "NaN", "Infinity" and "-Infinity"; a
// complex element is two numbers in a row.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/status.h"
#include "core/format/array.h"

namespace torchd {

// Reads a number, nested lists, or {"dtype", "shape", "data"}. The dtype is the one in the text, or
// else `dtype`, or else BOOL, I64 or F32 according to the elements. Floats are rounded to the
// dtype; a value out of its range is refused.
absl::StatusOr<Array> ArrayFromJson(std::string_view text, std::optional<DType> dtype);

// Reads a flat list, or nested lists that match the shape. Builds no JSON tree, so it needs little
// more memory than the result. REQUIRES: the dtype is not complex, and at least 8 bits wide.
absl::StatusOr<Array> ArrayFromLists(std::string_view text, const TensorType& type);

// Converts `array` to `dtype`; nullopt if any value would change.
// REQUIRES: `array` has a signed integer dtype.
std::optional<Array> ConvertExactly(const Array& array, DType dtype);

// Each element as a JSON value that reads back exactly.
std::vector<std::string> ElementsAsJson(const Array& array);

// Appends the elements in `data` to `json`, as one flat list.
void AppendAsJson(DType dtype, std::string_view data, std::string& json);

std::string NumberAsJson(double value);

}  // namespace torchd
