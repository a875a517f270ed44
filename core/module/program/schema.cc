#include "core/module/program/schema.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <utility>

#include "ATen/ops/empty.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

#include "core/base/text.h"
#include "core/tensor/convert.h"

namespace torchd::schema {
namespace {

Json::const_iterator OnlyMember(const Json& json) {
  if (!json.is_object() || json.size() != 1)
    throw std::invalid_argument("the program is damaged: a value is not of exactly one kind");
  return json.begin();
}

// An infinity or NaN is a string.
double RealIn(const Json& json) {
  double value = 0;
  return json.is_string() && absl::SimpleAtod(TextIn(json), &value) ? value : json.get<double>();
}

// The member of `known` for a code that counts from `first`.
template <typename T, size_t Count>
T Decode(std::string_view what, const Json& code, int64_t first,
         const std::array<T, Count>& known) {
  const int64_t number = IntegerIn(code);
  if (number < first || std::cmp_greater_equal(number - first, Count))
    Refuse(absl::StrCat("the ", what, " number ", number));
  return known[number - first];
}

}  // namespace

Tagged::Tagged(const Json& json) : tag(OnlyMember(json).key()), value(json.front()) {}

void Refuse(std::string_view what) {
  throw std::invalid_argument(absl::StrCat("the program has ", what, ", which torchd cannot run"));
}

int64_t IntegerIn(const Json& json) {
  if (!json.is_number_integer() || (json.is_number_unsigned() && json > uint64_t{INT64_MAX}))
    Refuse(absl::StrCat(Quote(json.dump()), " in place of a 64-bit integer"));
  return json.get<int64_t>();
}

at::ScalarType ScalarTypeIn(const Json& code) {
  using enum at::ScalarType;
  constexpr int64_t kFirstNewer = 28;
  if (IntegerIn(code) >= kFirstNewer) {
    return Decode("dtype", code, kFirstNewer,
                  std::array{UInt16, Float8_e4m3fn, Float8_e5m2, Float8_e4m3fnuz, Float8_e5m2fnuz,
                             Float8_e8m0fnu, UInt32, UInt64});
  }
  return Decode("dtype", code, 1,
                std::array{Byte, Char, Short, Int, Long, Half, Float, Double, ComplexHalf,
                           ComplexFloat, ComplexDouble, Bool, BFloat16});
}

DType DTypeIn(const Json& code) { return TypeOf(at::empty({0}, ScalarTypeIn(code)))->dtype; }

c10::Device DeviceIn(const Json& device) { return {c10::Device(TextIn(device.at("type"))).type()}; }

Shape SizesIn(const Json& sizes, bool as_in_example) {
  if (sizes.size() > kMaxRank) Refuse(absl::StrCat("a tensor of ", sizes.size(), " dimensions"));
  Shape shape;
  for (const Json& size : ListIn(sizes)) {
    const auto [tag, value] = Tagged(size);
    shape.push_back(tag == "as_int" ? IntegerIn(value)
                    : as_in_example ? IntegerIn(value.at("hint").at("as_int"))
                                    : -1);
  }
  return shape;
}

const std::string* NameIn(const Json& argument) {
  const auto [tag, value] = Tagged(argument);
  if (tag == "as_tensor") return &TextIn(value.at("name"));
  if (tag == "as_name") return &TextIn(value);
  const bool wraps =
      tag == "as_optional_tensor" || (tag.starts_with("as_sym_") && value.is_object());
  return wraps ? NameIn(value) : nullptr;
}

std::optional<c10::IValue> ConstantIn(const Json& argument) {
  const auto [tag, value] = Tagged(argument);
  if (NameIn(argument) != nullptr || value.is_array()) return std::nullopt;
  if (tag == "as_optional_tensor" || tag.starts_with("as_sym_")) return ConstantIn(value);
  if (tag == "as_none") return c10::IValue();
  if (tag == "as_int") return IntegerIn(value);
  if (tag == "as_float") return RealIn(value);
  if (tag == "as_bool") return value.get<bool>();
  if (tag == "as_string") return TextIn(value);
  if (tag == "as_complex")
    return c10::complex<double>(RealIn(value.at("real")), RealIn(value.at("imag")));
  if (tag == "as_device") return DeviceIn(value);
  if (tag == "as_scalar_type") return ScalarTypeIn(value);
  if (tag == "as_layout") {
    using enum c10::Layout;
    return Decode("layout", value, 1,
                  std::array{Sparse, SparseCsr, SparseCsc, SparseBsr, SparseBsc, Mkldnn, Strided});
  }
  if (tag == "as_memory_format") {
    using enum c10::MemoryFormat;
    return Decode("memory format", value, 1,
                  std::array{Contiguous, ChannelsLast, ChannelsLast3d, Preserve});
  }
  Refuse("an argument of the kind " + Quote(tag));
}

}  // namespace torchd::schema
