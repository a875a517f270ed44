// Tensors as JSON. NaN and the infinities are the strings "NaN", "Infinity" and "-Infinity"; a
// complex element is two numbers in a row.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

#include "core/format/array.h"

namespace torchd {

// Reads a number, nested lists, or {"dtype", "shape", "data"}. Where the text names no dtype it is
// `dtype`, or failing that BOOL, I64 or F32 according to the elements. Floats are rounded to the
// dtype; a value that it cannot hold is refused.
absl::StatusOr<Array> ArrayFromJson(std::string_view text, std::optional<DType> dtype);

// From a flat list, or nested ones that agree with the shape. It builds no tree, so it takes little
// more memory than its result. REQUIRES: the dtype is of whole bytes, and not complex.
absl::StatusOr<Array> ArrayFromLists(std::string_view text, const TensorType& type);

// The same values in another dtype, if that holds each of them exactly.
// REQUIRES: `array` is of a signed integer dtype.
std::optional<Array> ConvertExactly(const Array& array, DType dtype);

// Each element as a JSON value that reads back exactly.
std::vector<std::string> ElementsAsJson(const Array& array);

// Appends them as one flat list.
void AppendAsJson(DType dtype, std::string_view data, std::string& json);

std::string NumberAsJson(double value);

}  // namespace torchd
