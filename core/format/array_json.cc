#include "core/format/array_json.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstring>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "nlohmann/json.hpp"

#include "core/base/json.h"
#include "core/base/text.h"
#include "core/format/floats.h"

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
    return InvalidArgument("the lists differ in length or depth; the first ones give the shape ",
                           Describe(shape));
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

absl::Status WrongCount(const TensorType& type, uint64_t wanted, uint64_t count) {
  return InvalidArgument(Describe(type), " needs ", wanted, " numbers, but there are ", count);
}

// REQUIRES: `array.data` has room for the element, and those bytes are zero.
absl::Status SetElement(size_t index, const Json& element, Array& array) {
  const DType dtype = RealPartOf(array.type.dtype);
  const auto width = static_cast<size_t>(BitWidth(dtype));
  std::optional<uint64_t> bits;
  if (ClassOf(dtype) != DTypeClass::kFloat) {
    bits = EncodeInteger(dtype, element);
  } else if (const std::optional<double> number = AsDouble(element)) {
    bits = EncodeFloat(dtype, *number);
  }
  if (!bits) {
    return InvalidArgument("element ", index, " is ", Show(element), ", which ", Name(dtype),
                           " cannot hold");
  }
  const size_t offset = index * width / 8;
  const size_t shift = index * width % 8;
  const uint64_t word = (*bits << shift) | static_cast<unsigned char>(array.data[offset]);
  std::memcpy(&array.data[offset], &word, (shift + width + 7) / 8);
  return absl::OkStatus();
}

absl::StatusOr<Array> Encode(TensorType type, const Elements& elements) {
  ABSL_ASSIGN_OR_RETURN(const uint64_t size, ByteSize(type.dtype, type.shape));
  const auto width = static_cast<size_t>(BitWidth(RealPartOf(type.dtype)));
  if (size * 8 != elements.size() * width)
    return WrongCount(type, size * 8 / width, elements.size());
  Array array{std::move(type), std::string(size, '\0')};
  for (size_t i = 0; i < elements.size(); ++i)
    ABSL_RETURN_IF_ERROR(SetElement(i, *elements[i], array));
  return array;
}

// Writes the elements of nested lists into an array as they are parsed.
class ListReader final : public nlohmann::json_sax<Json> {
 public:
  // Elements past `room` are only counted.
  ListReader(Array& array, size_t room) : array_(array), room_(room) {}

  bool null() override { return Add(nullptr); }
  bool boolean(bool value) override { return Add(value); }
  bool number_integer(int64_t value) override { return Add(value); }
  bool number_unsigned(uint64_t value) override { return Add(value); }
  bool number_float(double value, const std::string& /*text*/) override { return Add(value); }
  bool string(std::string& value) override { return Add(value); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool start_object(size_t /*size*/) override { return Fail("an element is an object"); }
  bool key(std::string& /*value*/) override { return false; }
  bool end_object() override { return false; }

  bool start_array(size_t /*size*/) override {
    starts_.push_back(count);
    return starts_.size() <= kMaxRank || Fail("the lists nest too deeply");
  }

  // An inner list must hold a whole row, or plane, of the shape.
  bool end_array() override {
    const size_t held = count - starts_.back();
    starts_.pop_back();
    size_t whole = 1;
    for (auto size = array_.type.shape.rbegin(); whole != held && size != array_.type.shape.rend();
         ++size)
      whole *= *size;
    return starts_.empty() || whole == held ||
           Fail(absl::StrCat("a list of ", held, " numbers does not fit the shape ",
                             Describe(array_.type.shape)));
  }

  bool parse_error(size_t /*place*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    return Fail("not valid JSON: " + CauseOf(error));
  }

  absl::Status status;
  size_t count = 0;

 private:
  bool Add(const Json& element) {
    if (count < room_) status = SetElement(count, element, array_);
    ++count;
    return status.ok();
  }

  bool Fail(std::string_view why) {
    status = InvalidArgument(why);
    return false;
  }

  Array& array_;
  const size_t room_;
  std::vector<size_t> starts_;  // the count when each open list began
};

absl::StatusOr<Array> FromLists(const Json& lists, std::optional<DType> dtype,
                                std::optional<Shape> stated_shape) {
  Shape shape;
  for (const Json* level = &lists; level->is_array(); level = &level->front()) {
    shape.push_back(std::ssize(*level));
    if (level->empty()) break;
    if (shape.size() > kMaxRank) return InvalidArgument("the lists nest too deeply");
  }
  Elements elements;
  ABSL_RETURN_IF_ERROR(Flatten(lists, shape, 0, elements));
  if (dtype && ClassOf(*dtype) == DTypeClass::kComplex && !shape.empty() && shape.back() == 2)
    shape.pop_back();
  return Encode({dtype ? *dtype : GuessDType(elements), std::move(stated_shape).value_or(shape)},
                elements);
}

absl::StatusOr<Array> FromObject(const Json& object, std::optional<DType> dtype) {
  absl::Status malformed = InvalidArgument(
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

// Python's json module writes NaN and Infinity without quotes, which is not JSON. No other string
// in a valid tensor contains these words, so the text need not be parsed to find them.
std::string QuoteNonFinite(std::string_view text) {
  return absl::StrReplaceAll(text, {{"NaN", R"("NaN")"},
                                    {R"("NaN")", R"("NaN")"},
                                    {"Infinity", R"("Infinity")"},
                                    {R"("Infinity")", R"("Infinity")"},
                                    {"-Infinity", R"("-Infinity")"},
                                    {R"("-Infinity")", R"("-Infinity")"}});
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

void ForEachElement(DType type, std::string_view data,
                    absl::FunctionRef<void(std::string_view)> take) {
  const DType dtype = RealPartOf(type);
  const auto width = static_cast<size_t>(BitWidth(dtype));
  for (size_t bit = 0; bit + width <= data.size() * 8; bit += width) {
    uint64_t word = 0;
    std::memcpy(&word, &data[bit / 8], ((bit % 8) + width + 7) / 8);
    const uint64_t top_aligned = (word >> (bit % 8)) << (64 - width);
    const uint64_t bits = top_aligned >> (64 - width);
    if (dtype == DType::kBool) {
      take(bits != 0 ? "true" : "false");
    } else if (ClassOf(dtype) == DTypeClass::kUnsigned) {
      take(absl::StrCat(bits));
    } else if (ClassOf(dtype) == DTypeClass::kSigned) {
      take(absl::StrCat(static_cast<int64_t>(top_aligned) >> (64 - width)));
    } else if (dtype == DType::kF64) {
      take(FloatAsJson(DecodeFloat(dtype, bits)));
    } else {
      take(FloatAsJson(static_cast<float>(DecodeFloat(dtype, bits))));
    }
  }
}

}  // namespace

absl::StatusOr<Array> ArrayFromJson(std::string_view text, std::optional<DType> dtype) {
  ABSL_ASSIGN_OR_RETURN(const Json json, ParseJson(QuoteNonFinite(text)));
  return json.is_object() ? FromObject(json, dtype) : FromLists(json, dtype, std::nullopt);
}

absl::StatusOr<Array> ArrayFromLists(std::string_view text, const TensorType& type) {
  ABSL_ASSIGN_OR_RETURN(const uint64_t size, ByteSize(type.dtype, type.shape));
  const uint64_t wanted = size / std::max(1, BitWidth(RealPartOf(type.dtype)) / 8);
  // Allocate nothing if the text is too short to hold that many elements.
  const bool can_fit = wanted <= (text.size() + 1) / 2;
  Array array{type, std::string(can_fit ? size : 0, '\0')};
  ListReader reader(array, can_fit ? wanted : 0);
  if (absl::StrContains(text, "NaN") || absl::StrContains(text, "Infinity")) {
    Json::sax_parse(QuoteNonFinite(text), &reader);
  } else {
    Json::sax_parse(text, &reader);
  }
  ABSL_RETURN_IF_ERROR(reader.status);
  if (reader.count != wanted) return WrongCount(type, wanted, reader.count);
  return array;
}

std::optional<Array> ConvertExactly(const Array& array, DType dtype) {
  if (BitWidth(dtype) < 8 || ClassOf(dtype) == DTypeClass::kComplex) return std::nullopt;
  const auto from = static_cast<size_t>(BitWidth(array.type.dtype) / 8);
  const auto to = static_cast<size_t>(BitWidth(dtype) / 8);
  Array converted{{dtype, array.type.shape}, std::string(array.data.size() / from * to, '\0')};
  for (size_t i = 0; i < array.data.size() / from; ++i) {
    int64_t number = static_cast<signed char>(array.data[((i + 1) * from) - 1]) < 0 ? -1 : 0;
    std::memcpy(&number, &array.data[i * from], from);
    const bool is_float = ClassOf(dtype) == DTypeClass::kFloat;
    const std::optional<uint64_t> bits =
        is_float ? EncodeFloat(dtype, static_cast<double>(number)) : EncodeInteger(dtype, number);
    if (!bits || (is_float && static_cast<__int128_t>(DecodeFloat(dtype, *bits)) != number))
      return std::nullopt;
    std::memcpy(&converted.data[i * to], &*bits, to);
  }
  return converted;
}

std::vector<std::string> ElementsAsJson(const Array& array) {
  std::vector<std::string> elements;
  ForEachElement(array.type.dtype, array.data,
                 [&](std::string_view element) { elements.emplace_back(element); });
  return elements;
}

void AppendAsJson(DType dtype, std::string_view data, std::string& json) {
  json += '[';
  std::string_view comma;
  ForEachElement(dtype, data, [&](std::string_view element) {
    absl::StrAppend(&json, std::exchange(comma, ","), element);
  });
  json += ']';
}

std::string NumberAsJson(double value) { return FloatAsJson(value); }

}  // namespace torchd
