#include "core/format/array_json.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <concepts>
#include <cstring>
#include <type_traits>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "nlohmann/json.hpp"

#include "core/base/json.h"
#include "core/base/text.h"
#include "core/format/floats.h"
#include "core/format/number_lists.h"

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

// Gives the bits of one real element; nullopt if the dtype cannot hold the value.
class Encoder {
 public:
  explicit Encoder(DType dtype)
      : dtype_(dtype),
        is_float_(ClassOf(dtype) == DTypeClass::kFloat),
        range_(dtype == DType::kBool ? 2 : __int128_t{1} << BitWidth(dtype)),
        lowest_(ClassOf(dtype) == DTypeClass::kSigned ? -range_ / 2 : 0) {}

  template <std::integral Integer>
  std::optional<uint64_t> Bits(Integer value) const {
    if (is_float_) {
      if (std::is_same_v<Integer, bool>) return std::nullopt;
      return EncodeFloat(dtype_, static_cast<double>(value));
    }
    const __int128_t wide = value;
    if (wide < lowest_ || wide >= lowest_ + range_) return std::nullopt;
    return static_cast<uint64_t>(value);
  }

  std::optional<uint64_t> Bits(double value) const {
    if (is_float_) return EncodeFloat(dtype_, value);
    if (std::abs(value) > 0x1p53 || std::trunc(value) != value) return std::nullopt;
    return Bits(static_cast<int64_t>(value));
  }

  std::optional<uint64_t> Bits(const Json& value) const {
    if (value.is_boolean()) return Bits(value.get<bool>());
    if (value.is_number_unsigned()) return Bits(value.get<uint64_t>());
    if (value.is_number_integer()) return Bits(value.get<int64_t>());
    if (value.is_number()) return Bits(value.get<double>());
    if (value == "NaN") return Bits(std::nan(""));
    if (value == "Infinity") return Bits(HUGE_VAL);
    if (value == "-Infinity") return Bits(-HUGE_VAL);
    return std::nullopt;
  }

 private:
  const DType dtype_;
  const bool is_float_;
  const __int128_t range_;
  const __int128_t lowest_;
};

absl::Status WrongCount(const TensorType& type, uint64_t wanted, uint64_t count) {
  return InvalidArgument(Describe(type), " needs ", wanted, " numbers, but there are ", count);
}

absl::Status CannotHold(DType dtype, size_t index, const Json& element) {
  return InvalidArgument("element ", index, " is ", Show(element), ", which ",
                         Name(RealPartOf(dtype)), " cannot hold");
}

// REQUIRES: `data` has room for the element. Elements are set in order.
void SetElement(size_t index, size_t width, uint64_t bits, char* data) {
  char* const place = data + (index * width / 8);
  const size_t shift = index * width % 8;
  const uint64_t word = (bits << shift) | (shift > 0 ? static_cast<unsigned char>(*place) : 0U);
  std::memcpy(place, &word, (shift + width + 7) / 8);
}

absl::StatusOr<Array> Encode(TensorType type, const Elements& elements) {
  ABSL_ASSIGN_OR_RETURN(const uint64_t size, ByteSize(type.dtype, type.shape));
  const auto width = static_cast<size_t>(BitWidth(RealPartOf(type.dtype)));
  if (size * 8 != elements.size() * width)
    return WrongCount(type, size * 8 / width, elements.size());
  Array array{std::move(type), std::string(size, '\0')};
  const Encoder encoder(RealPartOf(array.type.dtype));
  for (size_t i = 0; i < elements.size(); ++i) {
    const std::optional<uint64_t> bits = encoder.Bits(*elements[i]);
    if (!bits) return CannotHold(array.type.dtype, i, *elements[i]);
    SetElement(i, width, *bits, array.data.data());
  }
  return array;
}

// Writes the elements of nested lists into an array, for NumberListScanner or nlohmann's parser.
class ListReader final : public nlohmann::json_sax<Json> {
 public:
  // Elements past `room` are only counted.
  ListReader(Array& array, size_t room)
      : array_(array),
        room_(room),
        width_(BitWidth(RealPartOf(array.type.dtype))),
        encoder_(RealPartOf(array.type.dtype)) {}

  template <typename Element>
  bool Take(const Element& element) {
    if (count < room_ && !Store(element)) return false;
    ++count;
    return true;
  }

  bool OpenList() {
    starts_.push_back(count);
    return starts_.size() <= kMaxRank || Fail("the lists nest too deeply");
  }

  // An inner list must hold a whole row, or plane, of the shape.
  bool CloseList() {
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

  bool null() override { return Take(Json()); }
  bool boolean(bool value) override { return Take(value); }
  bool number_integer(int64_t value) override { return Take(value); }
  bool number_unsigned(uint64_t value) override { return Take(value); }
  bool number_float(double value, const std::string& /*text*/) override { return Take(value); }
  bool string(std::string& value) override { return Take(Json(value)); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool start_object(size_t /*size*/) override { return Fail("an element is an object"); }
  bool key(std::string& /*value*/) override { return false; }
  bool end_object() override { return false; }
  bool start_array(size_t /*size*/) override { return OpenList(); }
  bool end_array() override { return CloseList(); }

  bool parse_error(size_t /*place*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    return Fail("not valid JSON: " + CauseOf(error));
  }

  absl::Status status;
  size_t count = 0;

 private:
  template <typename Element>
  bool Store(const Element& element) {
    const std::optional<uint64_t> bits = encoder_.Bits(element);
    if (bits) {
      SetElement(count, width_, *bits, array_.data.data());
    } else {
      status = CannotHold(array_.type.dtype, count, element);
    }
    return bits.has_value();
  }

  // A short cut for F32, as the general way takes as long as parsing the number.
  bool Store(double element) {
    const auto narrow = static_cast<float>(element);
    if (array_.type.dtype != DType::kF32 || std::isinf(narrow)) return Store<double>(element);
    std::memcpy(&array_.data[count * sizeof(narrow)], &narrow, sizeof(narrow));
    return true;
  }

  bool Fail(std::string_view why) {
    status = InvalidArgument(why);
    return false;
  }

  Array& array_;
  const size_t room_;
  const size_t width_;
  const Encoder encoder_;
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

// Returns the number of elements in the text. Stores the first `room` of them.
absl::StatusOr<size_t> ReadLists(std::string_view text, size_t room, Array& array) {
  if (ListReader quick(array, room); NumberListScanner(text, quick).Scan()) return quick.count;
  // The full parser takes the rest of JSON, and says what is wrong.
  ListReader reader(array, room);
  if (absl::StrContains(text, "NaN") || absl::StrContains(text, "Infinity")) {
    Json::sax_parse(QuoteNonFinite(text), &reader);
  } else {
    Json::sax_parse(text, &reader);
  }
  ABSL_RETURN_IF_ERROR(reader.status);
  return reader.count;
}

// More than the text of any element, with a comma.
constexpr size_t kElementRoom = 32;

// These write at `out`, which has kElementRoom bytes, and return the end of the text.
char* WriteWord(std::string_view word, char* out) { return std::ranges::copy(word, out).out; }

char* WriteInteger(std::integral auto value, char* out) {
  return std::to_chars(out, out + kElementRoom, value).ptr;
}

char* WriteFloat(std::floating_point auto value, char* out) {
  if (std::isnan(value)) return WriteWord(R"("NaN")", out);
  if (std::isinf(value)) return WriteWord(value > 0 ? R"("Infinity")" : R"("-Infinity")", out);
  // std::to_chars would branch on the sign, which the processor cannot predict.
  *out = '-';
  char* const end =
      std::to_chars(out + std::signbit(value), out + kElementRoom, std::abs(value)).ptr;
  const auto is_mark = [](char letter) { return letter == '.' || letter == 'e'; };
  return std::trunc(value) != value || std::any_of(out, end, is_mark) ? end : WriteWord(".0", end);
}

// The elements of a tensor's data. A complex element counts as two.
class ElementWriter {
 public:
  ElementWriter(DType dtype, std::string_view data)
      : dtype_(RealPartOf(dtype)), class_(ClassOf(dtype_)), width_(BitWidth(dtype_)), data_(data) {}

  size_t size() const { return data_.size() * 8 / width_; }

  char* Write(size_t index, char* out) const {
    if (dtype_ == DType::kF32) {
      // Readers parse a double and then round it. That changes only this float's shortest text.
      const auto value = Load<float>(index);
      return std::abs(value) != 7.038531e-26F ? WriteFloat(value, out)
                                              : WriteFloat(static_cast<double>(value), out);
    }
    if (dtype_ == DType::kF64) return WriteFloat(Load<double>(index), out);
    const size_t bit = index * width_;
    uint64_t word = 0;
    std::memcpy(&word, &data_[bit / 8], ((bit % 8) + width_ + 7) / 8);
    const uint64_t top_aligned = (word >> (bit % 8)) << (64 - width_);
    const uint64_t bits = top_aligned >> (64 - width_);
    if (class_ == DTypeClass::kBool) return WriteWord(bits != 0 ? "true" : "false", out);
    if (class_ == DTypeClass::kUnsigned) return WriteInteger(bits, out);
    if (class_ == DTypeClass::kSigned)
      return WriteInteger(static_cast<int64_t>(top_aligned) >> (64 - width_), out);
    return WriteFloat(static_cast<float>(DecodeFloat(dtype_, bits)), out);
  }

 private:
  template <typename Number>
  Number Load(size_t index) const {
    Number number;
    std::memcpy(&number, &data_[index * sizeof(number)], sizeof(number));
    return number;
  }

  const DType dtype_;
  const DTypeClass class_;
  const size_t width_;
  const std::string_view data_;
};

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
  ABSL_ASSIGN_OR_RETURN(const size_t count, ReadLists(text, can_fit ? wanted : 0, array));
  if (count != wanted) return WrongCount(type, wanted, count);
  return array;
}

std::optional<Array> ConvertExactly(const Array& array, DType dtype) {
  if (BitWidth(dtype) < 8 || ClassOf(dtype) == DTypeClass::kComplex) return std::nullopt;
  const auto from = static_cast<size_t>(BitWidth(array.type.dtype) / 8);
  const auto to = static_cast<size_t>(BitWidth(dtype) / 8);
  Array converted{{dtype, array.type.shape}, std::string(array.data.size() / from * to, '\0')};
  const Encoder encoder(dtype);
  const bool is_float = ClassOf(dtype) == DTypeClass::kFloat;
  for (size_t i = 0; i < array.data.size() / from; ++i) {
    int64_t number = static_cast<signed char>(array.data[((i + 1) * from) - 1]) < 0 ? -1 : 0;
    std::memcpy(&number, &array.data[i * from], from);
    const std::optional<uint64_t> bits = encoder.Bits(number);
    if (!bits || (is_float && static_cast<__int128_t>(DecodeFloat(dtype, *bits)) != number))
      return std::nullopt;
    std::memcpy(&converted.data[i * to], &*bits, to);
  }
  return converted;
}

std::vector<std::string> ElementsAsJson(const Array& array) {
  const ElementWriter writer(array.type.dtype, array.data);
  std::vector<std::string> elements;
  elements.reserve(writer.size());
  std::array<char, kElementRoom> text{};
  for (size_t i = 0; i < writer.size(); ++i)
    elements.emplace_back(text.data(), writer.Write(i, text.data()));
  return elements;
}

void AppendAsJson(DType dtype, std::string_view data, std::string& json) {
  constexpr size_t kBlock = 512;
  const ElementWriter writer(dtype, data);
  const size_t count = writer.size();
  std::array<char, kBlock * kElementRoom> text;
  json += '[';
  for (size_t start = 0; start < count; start += kBlock) {
    char* end = text.data();
    for (size_t i = start; i < std::min(start + kBlock, count); ++i) {
      end = writer.Write(i, end);
      *end++ = ',';
    }
    const auto size = static_cast<size_t>(end - text.data());
    // Growing step by step would copy the text, and touch twice the memory.
    if (start == 0) json.reserve(json.size() + (size * (count / kBlock + 1) * 9 / 8));
    json.append(text.data(), size);
  }
  if (count > 0) json.pop_back();
  json += ']';
}

std::string NumberAsJson(double value) {
  std::array<char, kElementRoom> text{};
  return {text.data(), WriteFloat(value, text.data())};
}

}  // namespace torchd
