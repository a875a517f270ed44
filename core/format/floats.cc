#include "core/format/floats.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

namespace torchd {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// A float format of at most 16 bits. A "code" is the bits without the sign; codes sort by value.
struct Minifloat {
  unsigned mantissa_bits;
  int bias;
  uint64_t sign;     // the sign bit, or 0
  uint64_t largest;  // the largest finite code
  std::optional<uint64_t> infinity;
  std::optional<uint64_t> nan;  // equal to `sign` where NaN takes the place of -0
};

Minifloat MinifloatOf(DType dtype) {
  switch (dtype) {
    case DType::kF4:
      return {1, 1, 0x8, 0x7, {}, {}};
    case DType::kF6E2M3:
      return {3, 1, 0x20, 0x1f, {}, {}};
    case DType::kF6E3M2:
      return {2, 3, 0x20, 0x1f, {}, {}};
    case DType::kF8E5M2:
      return {2, 15, 0x80, 0x7b, 0x7c, 0x7f};
    case DType::kF8E4M3:
      return {3, 7, 0x80, 0x7e, {}, 0x7f};
    case DType::kF8E8M0:
      return {0, 127, 0, 0xfe, {}, 0xff};
    case DType::kF8E4M3Fnuz:
      return {3, 8, 0x80, 0x7f, {}, 0x80};
    case DType::kF8E5M2Fnuz:
      return {2, 16, 0x80, 0x7f, {}, 0x80};
    case DType::kF16:
      return {10, 15, 0x8000, 0x7bff, 0x7c00, 0x7e00};
    default:
      return {7, 127, 0x8000, 0x7f7f, 0x7f80, 0x7fc0};
  }
}

double Magnitude(const Minifloat& format, uint64_t code) {
  const auto exponent = static_cast<int>(code >> format.mantissa_bits);
  const uint64_t one = uint64_t{1} << format.mantissa_bits;
  const bool subnormal = exponent == 0 && format.mantissa_bits > 0;
  return std::ldexp(
      static_cast<double>((code & (one - 1)) + (subnormal ? 0 : one)),
      (subnormal ? 1 : exponent) - format.bias - static_cast<int>(format.mantissa_bits));
}

// The largest finite code that is not above `magnitude`, or else 0.
uint64_t CodeAtOrBelow(const Minifloat& format, double magnitude) {
  const int exponent = std::max(std::ilogb(magnitude), 1 - format.bias);
  const double steps = std::ldexp(magnitude, static_cast<int>(format.mantissa_bits) - exponent);
  const uint64_t first = static_cast<uint64_t>(exponent + format.bias - 1) << format.mantissa_bits;
  return std::min(first + static_cast<uint64_t>(steps), format.largest);
}

std::optional<uint64_t> Encode(const Minifloat& format, double value) {
  if (std::isnan(value)) return format.nan;
  if (format.sign == 0 && value <= 0) return std::nullopt;
  const uint64_t sign = std::signbit(value) ? format.sign : 0;
  if (std::isinf(value)) return format.infinity ? *format.infinity | sign : format.infinity;
  const double magnitude = std::abs(value);
  uint64_t code = CodeAtOrBelow(format, magnitude);
  const double middle = (Magnitude(format, code) + Magnitude(format, code + 1)) / 2;
  if (magnitude > middle || (magnitude == middle && code % 2 == 1)) ++code;
  if (code > format.largest) return std::nullopt;
  return (code | sign) == format.nan ? code : code | sign;
}

// For IEEE layouts: without its sign, every code above `infinity` is a NaN. Sums that carry into
// the sign bit stand for comparisons, as every CPU has vector instructions for them.
template <typename Signed>
Finiteness ScanIeee(std::string_view data, Signed infinity) {
  using Bits = std::make_unsigned_t<Signed>;
  constexpr Bits kUnsigned = std::numeric_limits<Signed>::max();
  const Bits margin = kUnsigned - infinity;
  using Vector [[gnu::vector_size(16)]] = Bits;
  Vector nan{};
  Vector not_finite{};
  const auto scan = [&](size_t offset, size_t size) {
    Vector bits{};
    std::memcpy(&bits, &data[offset], size);
    const Vector raised = (bits & kUnsigned) + margin;
    nan |= raised;
    not_finite |= raised + 1;
  };
  const size_t rest = data.size() % sizeof(Vector);
  for (size_t i = 0; i < data.size() - rest; i += sizeof(Vector)) scan(i, sizeof(Vector));
  if (rest > 0) scan(data.size() - rest, rest);
  Finiteness worst = Finiteness::kFinite;
  for (size_t i = 0; i < sizeof(Vector) / sizeof(Bits); ++i) {
    if (nan[i] > kUnsigned) return Finiteness::kHasNan;
    if (not_finite[i] > kUnsigned) worst = Finiteness::kHasInfinity;
  }
  return worst;
}

}  // namespace

double DecodeFloat(DType dtype, uint64_t bits) {
  if (dtype == DType::kF64) return std::bit_cast<double>(bits);
  if (dtype == DType::kF32) return std::bit_cast<float>(static_cast<uint32_t>(bits));
  const Minifloat format = MinifloatOf(dtype);
  const uint64_t code = bits & ~format.sign;
  if (bits == format.nan || (code > format.largest && code != format.infinity)) return kNan;
  const double magnitude = code == format.infinity ? HUGE_VAL : Magnitude(format, code);
  return (bits & format.sign) != 0 ? -magnitude : magnitude;
}

std::optional<uint64_t> EncodeFloat(DType dtype, double value) {
  if (dtype == DType::kF64) return std::bit_cast<uint64_t>(value);
  if (dtype != DType::kF32) return Encode(MinifloatOf(dtype), value);
  const auto narrow = static_cast<float>(value);
  if (std::isinf(narrow) && !std::isinf(value)) return std::nullopt;
  return std::bit_cast<uint32_t>(narrow);
}

Finiteness ScanFiniteness(DType dtype, std::string_view data) {
  const auto has = [&](char byte) { return data.find(byte) != std::string_view::npos; };
  const auto nan_if = [](bool found) { return found ? Finiteness::kHasNan : Finiteness::kFinite; };
  switch (RealPartOf(dtype)) {
    case DType::kF64:
      return ScanIeee<int64_t>(data, 0x7ff0000000000000);
    case DType::kF32:
      return ScanIeee<int32_t>(data, 0x7f800000);
    case DType::kBF16:
      return ScanIeee<int16_t>(data, 0x7f80);
    case DType::kF16:
      return ScanIeee<int16_t>(data, 0x7c00);
    case DType::kF8E5M2:
      return ScanIeee<int8_t>(data, 0x7c);
    case DType::kF8E4M3:
      return nan_if(has('\x7f') || has('\xff'));
    case DType::kF8E8M0:
      return nan_if(has('\xff'));
    case DType::kF8E4M3Fnuz:
    case DType::kF8E5M2Fnuz:
      return nan_if(has('\x80'));
    default:
      return Finiteness::kFinite;
  }
}

}  // namespace torchd
