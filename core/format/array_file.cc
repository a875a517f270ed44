#include "core/format/array_file.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

#include "core/base/text.h"
#include "core/format/array_json.h"

namespace torchd {
namespace {

constexpr std::string_view kNpyMagic = "\x93NUMPY";

absl::Status Damaged() { return InvalidArgument("the .npy header is damaged"); }

// What follows `key` in the header, which is a Python dict literal.
std::string_view After(std::string_view header, std::string_view key) {
  const size_t found = header.find(absl::StrCat("'", key, "':"));
  if (found == std::string_view::npos) return "";
  return absl::StripLeadingAsciiWhitespace(header.substr(found + key.size() + 3));
}

absl::StatusOr<Shape> ParseShape(std::string_view text) {
  if (!absl::ConsumePrefix(&text, "(")) return Damaged();
  Shape shape;
  for (const std::string_view part :
       absl::StrSplit(text.substr(0, text.find(')')), ',', absl::SkipWhitespace())) {
    if (!absl::SimpleAtoi(absl::StripSuffix(part, "L"), &shape.emplace_back())) return Damaged();
  }
  return shape;
}

// `descr` is like "<f4".
absl::StatusOr<DType> ParseDescr(std::string_view descr) {
  std::optional<DType> dtype;
  if (unsigned bytes = 0; descr.size() > 2 && absl::SimpleAtoi(descr.substr(2), &bytes)) {
    dtype = descr.substr(1) == "b1"
                ? DType::kBool
                : DTypeFromName(absl::StrCat(absl::AsciiStrToUpper(descr.substr(1, 1)), bytes * 8));
  }
  if (dtype && absl::ascii_islower(descr[1])) return *dtype;
  return InvalidArgument("the array's dtype ", Quote(descr),
                         " is not supported; save it as numbers or booleans");
}

std::string ToRowMajor(std::string_view column_major, const Shape& shape, size_t element_size) {
  std::string result(column_major.size(), '\0');
  for (size_t from = 0; from < result.size() / element_size; ++from) {
    size_t to = 0;
    size_t rest = from;
    for (const int64_t dimension : shape) {
      to = (to * dimension) + (rest % dimension);
      rest /= dimension;
    }
    std::memcpy(&result[to * element_size], &column_major[from * element_size], element_size);
  }
  return result;
}

// Reads an array of numbers or booleans, in either byte order and either memory order.
// `bytes` is what follows kNpyMagic.
absl::StatusOr<Array> ArrayFromNpy(std::string_view bytes) {
  if (bytes.size() < 6) return Damaged();
  const size_t length_size = bytes[0] == 1 ? 2 : 4;
  uint32_t header_size = 0;
  std::memcpy(&header_size, &bytes[2], length_size);
  bytes.remove_prefix(2 + length_size);
  if (header_size > bytes.size()) return Damaged();
  const std::string_view header = bytes.substr(0, header_size);
  bytes.remove_prefix(header_size);

  std::string_view descr = absl::StripPrefix(After(header, "descr"), "'");
  descr = descr.substr(0, descr.find('\''));
  Array array;
  ABSL_ASSIGN_OR_RETURN(array.type.dtype, ParseDescr(descr));
  ABSL_ASSIGN_OR_RETURN(array.type.shape, ParseShape(After(header, "shape")));
  ABSL_ASSIGN_OR_RETURN(const uint64_t size, ByteSize(array.type.dtype, array.type.shape));
  if (size != bytes.size()) {
    return InvalidArgument(Describe(array.type), " needs ", size, " bytes, but the file has ",
                           bytes.size());
  }

  const auto element_size = static_cast<size_t>(BitWidth(array.type.dtype) / 8);
  array.data = After(header, "fortran_order").starts_with("True")
                   ? ToRowMajor(bytes, array.type.shape, element_size)
                   : std::string(bytes);
  if (descr[0] == '>') {
    const size_t word = BitWidth(RealPartOf(array.type.dtype)) / 8;
    for (size_t i = 0; i < size; i += word) std::reverse(&array.data[i], &array.data[i + word]);
  }
  return array;
}

}  // namespace

bool IsImageFileName(std::string_view name) {
  return std::ranges::any_of(std::array{".jpg", ".jpeg", ".png", ".webp"},
                             [&](const char* end) { return absl::EndsWithIgnoreCase(name, end); });
}

bool IsArrayFileName(std::string_view name) {
  return absl::EndsWithIgnoreCase(name, ".npy") || absl::EndsWithIgnoreCase(name, ".json");
}

absl::StatusOr<Array> ArrayFromFileContents(std::string_view bytes, std::optional<DType> dtype) {
  if (absl::ConsumePrefix(&bytes, kNpyMagic)) {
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
