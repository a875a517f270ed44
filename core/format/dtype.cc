#include "core/format/dtype.h"

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"

#include "core/base/status.h"
#include "core/base/text.h"

namespace torchd {
namespace {

struct Traits {
  std::string_view name;
  int bits;
  DTypeClass dtype_class;
  std::array<std::string_view, 3> aliases;
};

using enum DTypeClass;
constexpr std::array<Traits, kDTypeCount> kTraits = {{
    {"BOOL", 8, kBool, {}},
    {"F4", 4, kFloat, {"float4_e2m1fn_x2"}},
    {"F6_E2M3", 6, kFloat, {}},
    {"F6_E3M2", 6, kFloat, {}},
    {"U8", 8, kUnsigned, {"uint8"}},
    {"I8", 8, kSigned, {"int8"}},
    {"F8_E5M2", 8, kFloat, {"float8_e5m2"}},
    {"F8_E4M3", 8, kFloat, {"float8_e4m3fn"}},
    {"F8_E8M0", 8, kFloat, {"float8_e8m0fnu"}},
    {"F8_E4M3FNUZ", 8, kFloat, {"float8_e4m3fnuz"}},
    {"F8_E5M2FNUZ", 8, kFloat, {"float8_e5m2fnuz"}},
    {"I16", 16, kSigned, {"int16"}},
    {"U16", 16, kUnsigned, {"uint16"}},
    {"F16", 16, kFloat, {"float16", "fp16", "half"}},
    {"BF16", 16, kFloat, {"bfloat16"}},
    {"I32", 32, kSigned, {"int32"}},
    {"U32", 32, kUnsigned, {"uint32"}},
    {"F32", 32, kFloat, {"float32", "fp32", "float"}},
    {"C64", 64, kComplex, {"complex64", "cfloat"}},
    {"F64", 64, kFloat, {"float64", "fp64", "double"}},
    {"I64", 64, kSigned, {"int64", "long"}},
    {"U64", 64, kUnsigned, {"uint64"}},
    {"C32", 32, kComplex, {"complex32", "chalf"}},
    {"C128", 128, kComplex, {"complex128", "cdouble"}},
}};

const Traits& TraitsOf(DType dtype) { return kTraits[static_cast<size_t>(dtype)]; }

}  // namespace

std::string_view Name(DType dtype) { return TraitsOf(dtype).name; }
int BitWidth(DType dtype) { return TraitsOf(dtype).bits; }
DTypeClass ClassOf(DType dtype) { return TraitsOf(dtype).dtype_class; }

DType RealPartOf(DType dtype) {
  if (dtype == DType::kC32) return DType::kF16;
  if (dtype == DType::kC64) return DType::kF32;
  return dtype == DType::kC128 ? DType::kF64 : dtype;
}

std::optional<DType> DTypeFromName(std::string_view name) {
  for (size_t i = 0; i < kTraits.size(); ++i) {
    if (kTraits[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

absl::StatusOr<DType> ParseDType(std::string_view text) {
  const std::string lower = absl::AsciiStrToLower(text);
  const std::string_view bare = absl::StripPrefix(absl::StripPrefix(lower, "torch."), "dtype_");
  for (size_t i = 0; i < kTraits.size() && !bare.empty(); ++i) {
    if (absl::EqualsIgnoreCase(kTraits[i].name, bare) ||
        std::ranges::count(kTraits[i].aliases, bare) > 0) {
      return static_cast<DType>(i);
    }
  }
  return InvalidArgument(Quote(text),
                         " is not a dtype; use a name such as F32, F16, BF16, I64, U8 or BOOL");
}

absl::StatusOr<uint64_t> ByteSize(DType dtype, std::span<const int64_t> shape) {
  if (shape.size() > kMaxRank)
    return InvalidArgument("the shape has ", shape.size(), " dimensions; the limit is ", kMaxRank);
  const auto refuse = [&](std::string_view problem) {
    return InvalidArgument(Name(dtype), Describe(shape), " ", problem);
  };
  // Zeros are left out of the product: an empty tensor's strides must not overflow either.
  int64_t bits = BitWidth(dtype);
  for (const int64_t dimension : shape) {
    if (dimension < 0) return refuse("has a negative dimension");
    if (__builtin_mul_overflow(bits, std::max<int64_t>(dimension, 1), &bits)) {
      return refuse("is too large");
    }
  }
  if (std::ranges::count(shape, 0) > 0) return 0;
  if (bits % 8 != 0) return refuse("does not fill a whole number of bytes");
  return bits / 8;
}

std::string Describe(std::span<const int64_t> shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ","), "]");
}

std::string Describe(const TensorType& type) {
  return absl::StrCat(Name(type.dtype), Describe(type.shape));
}

}  // namespace torchd
