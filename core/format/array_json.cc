#include "core/format/array_json.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstring>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "nlohmann/json.hpp"

#include "core/format/floats.h"
#include "core/format/text.h"

namespace torchd {
namespace {

using Json = nlohmann::json;
using Elements = std::vector<const Json*>;

std::string Show(const Json& value) {
  return value.is_structured() ? absl::StrCat("an ", value.type_name()) : Quote(value.dump());
}

absl::Status Flatten(const Json& value, const Shape& shape, size_t depth, Elements& elements) {
  const bool is_leaf = depth == shape.size();
  if (is_leaf ? value.is_array() : !value.is_array() || std::ssize(value) != shape[depth]) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the lists differ in length or depth; the first ones give the shape ", Describe(shape)));
  }
  if (is_leaf) {
    elements.push_back(&value);
    return absl::OkStatus();
  }
  for (const Json& member : value)
    ABSL_RETURN_IF_ERROR(Flatten(member, shape, depth + 1, elements));
  return absl::OkStatus();
}

DType GuessDType(const Elements& elements) {
  if (elements.empty()) return DType::kF32;
  if (std::ranges::all_of(elements, &Json::is_boolean)) return DType::kBool;
  return std::ranges::all_of(elements, &Json::is_number_integer) ? DType::kI64 : DType::kF32;
}

std::optional<double> AsDouble(const Json& value) {
  if (value.is_number()) return value.get<double>();
  if (value == "NaN") return std::nan("");
  if (value == "Infinity") return HUGE_VAL;
  if (value == "-Infinity") return -HUGE_VAL;
  return std::nullopt;
}

std::optional<uint64_t> EncodeInteger(DType dtype, const Json& value) {
  __int128_t number = 0;
  if (value.is_boolean()) {
    number = value.get<bool>() ? 1 : 0;
  } else if (value.is_number_unsigned()) {
    number = value.get<uint64_t>();
  } else if (value.is_number_integer()) {
    number = value.get<int64_t>();
  } else if (value.is_number() && std::abs(value.get<double>()) <= 0x1p53 &&
             std::trunc(value.get<double>()) == value.get<double>()) {
    number = static_cast<int64_t>(value.get<double>());
  } else {
    return std::nullopt;
  }
  const __int128_t range = dtype == DType::kBool ? 2 : __int128_t{1} << BitWidth(dtype);
  const __int128_t lowest = ClassOf(dtype) == DTypeClass::kSigned ? -range / 2 : 0;
  if (number < lowest || number >= lowest + range) return std::nullopt;
  return static_cast<uint64_t>(number);
}

absl::StatusOr<Array> Encode(TensorType type, const Elements& elements) {
  ABSL_ASSIGN_OR_RETURN(const uint64_t size, ByteSize(type.dtype, type.shape));
  const DType dtype = RealPartOf(type.dtype);
  const auto width = static_cast<size_t>(BitWidth(dtype));
  if (size * 8 != elements.size() * width) {
    return absl::InvalidArgumentError(absl::StrCat(Describe(type), " needs ", size * 8 / width,
                                                   " numbers, but there are ", elements.size()));
  }
  Array array{std::move(type), std::string(size, '\0')};
  for (size_t i = 0; i < elements.size(); ++i) {
    std::optional<uint64_t> bits;
    if (ClassOf(dtype) != DTypeClass::kFloat) {
      bits = EncodeInteger(dtype, *elements[i]);
    } else if (const std::optional<double> number = AsDouble(*elements[i])) {
      bits = EncodeFloat(dtype, *number);
    }
    if (!bits) {
      return absl::InvalidArgumentError(absl::StrCat("element ", i, " is ", Show(*elements[i]),
                                                     ", which ", Name(dtype), " cannot hold"));
    }
    const size_t offset = i * width / 8;
    const size_t shift = i * width % 8;
    const uint64_t word = (*bits << shift) | static_cast<unsigned char>(array.data[offset]);
    std::memcpy(&array.data[offset], &word, (shift + width + 7) / 8);
  }
  return array;
}

absl::StatusOr<Array> FromLists(const Json& lists, std::optional<DType> dtype,
                                std::optional<Shape> stated_shape) {
  Shape shape;
  for (const Json* level = &lists; level->is_array(); level = &level->front()) {
    shape.push_back(std::ssize(*level));
    if (level->empty()) break;
    if (shape.size() > kMaxRank) return absl::InvalidArgumentError("the lists nest too deeply");
  }
  Elements elements;
  ABSL_RETURN_IF_ERROR(Flatten(lists, shape, 0, elements));
  if (dtype && ClassOf(*dtype) == DTypeClass::kComplex && !shape.empty() && shape.back() == 2)
    shape.pop_back();
  return Encode({dtype ? *dtype : GuessDType(elements), std::move(stated_shape).value_or(shape)},
                elements);
}

absl::StatusOr<Array> FromObject(const Json& object, std::optional<DType> dtype) {
  absl::Status malformed = absl::InvalidArgumentError(
      R"(a tensor is nested lists, or an object like {"dtype": "F32", "shape": [2], "data": [1, 2]})");
  if (!object.contains("data")) return malformed;
  std::optional<Shape> shape;
  for (const auto& [key, value] : object.items()) {
    if (key == "dtype" && value.is_string()) {
      ABSL_ASSIGN_OR_RETURN(dtype, ParseDType(value.get<std::string>()));
    } else if (key == "shape" && value.is_array() &&
               std::ranges::all_of(value, &Json::is_number_integer)) {
      shape = value.get<Shape>();
    } else if (key != "data") {
      return Annotate(malformed, absl::StrCat("cannot use ", Quote(key)));
    }
  }
  return FromLists(object["data"], dtype, std::move(shape));
}

// Python's json module writes NaN and Infinity bare, which JSON has no words for.
std::string QuoteBareNonFinite(std::string_view text) {
  std::string result;
  bool in_string = false;
  while (!text.empty()) {
    size_t length = in_string && text[0] == '\\' ? std::min<size_t>(2, text.size()) : 1;
    if (text[0] == '"') in_string = !in_string;
    std::string_view quote;
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (in_string || !text.starts_with(word)) continue;
      length = word.size();
      quote = "\"";
    }
    result.append(quote).append(text.substr(0, length)).append(quote);
    text.remove_prefix(length);
  }
  return result;
}

template <typename Float>
std::string FloatAsJson(Float value) {
  if (std::isnan(value)) return R"("NaN")";
  if (std::isinf(value)) return value > 0 ? R"("Infinity")" : R"("-Infinity")";
  std::array<char, 32> buffer{};
  std::string text(buffer.begin(), std::to_chars(buffer.begin(), buffer.end(), value).ptr);
  if (text.find_first_of(".e") == std::string::npos) text += ".0";
  return text;
}

}  // namespace

absl::StatusOr<Array> ArrayFromJson(std::string_view text, std::optional<DType> dtype) {
  Json json;
  try {
    json = Json::parse(QuoteBareNonFinite(text));
  } catch (const Json::exception& error) {
    const std::string_view what = error.what();
    return absl::InvalidArgumentError(
        absl::StrCat("not valid JSON: ", Printable(what.substr(what.find("] ") + 2, 200))));
  }
  return json.is_object() ? FromObject(json, dtype) : FromLists(json, dtype, std::nullopt);
}

std::vector<std::string> ElementsAsJson(const Array& array) {
  const DType dtype = RealPartOf(array.type.dtype);
  const auto width = static_cast<size_t>(BitWidth(dtype));
  std::vector<std::string> elements;
  for (size_t bit = 0; bit + width <= array.data.size() * 8; bit += width) {
    uint64_t word = 0;
    std::memcpy(&word, &array.data[bit / 8], ((bit % 8) + width + 7) / 8);
    const uint64_t top_aligned = (word >> (bit % 8)) << (64 - width);
    const uint64_t bits = top_aligned >> (64 - width);
    if (dtype == DType::kBool) {
      elements.emplace_back(bits != 0 ? "true" : "false");
    } else if (ClassOf(dtype) == DTypeClass::kUnsigned) {
      elements.push_back(absl::StrCat(bits));
    } else if (ClassOf(dtype) == DTypeClass::kSigned) {
      elements.push_back(absl::StrCat(static_cast<int64_t>(top_aligned) >> (64 - width)));
    } else if (dtype == DType::kF64) {
      elements.push_back(FloatAsJson(DecodeFloat(dtype, bits)));
    } else {
      elements.push_back(FloatAsJson(static_cast<float>(DecodeFloat(dtype, bits))));
    }
  }
  return elements;
}

std::string NumberAsJson(double value) { return FloatAsJson(value); }

}  // namespace torchd
