// Element types and shapes, as safetensors names them.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace torchd {

// The order is the safetensors library's, which sorts tensors by it. kC32 and kC128 are additions.
enum class DType : uint8_t {
  kBool,
  kF4,
  kF6E2M3,
  kF6E3M2,
  kU8,
  kI8,
  kF8E5M2,
  kF8E4M3,
  kF8E8M0,
  kF8E4M3Fnuz,
  kF8E5M2Fnuz,
  kI16,
  kU16,
  kF16,
  kBF16,
  kI32,
  kU32,
  kF32,
  kC64,
  kF64,
  kI64,
  kU64,
  kC32,
  kC128,
};
inline constexpr int kDTypeCount = static_cast<int>(DType::kC128) + 1;

inline bool IsInSafetensors(DType dtype) { return dtype <= DType::kU64; }

enum class DTypeClass : uint8_t { kBool, kUnsigned, kSigned, kFloat, kComplex };

std::string_view Name(DType dtype);
int BitWidth(DType dtype);
DTypeClass ClassOf(DType dtype);

// The dtype of a complex number's real part. Returns any other dtype unchanged.
DType RealPartOf(DType dtype);

// Takes exactly the names that Name() gives.
std::optional<DType> DTypeFromName(std::string_view name);

// Also takes what people type: "float32", "torch.int64", "fp16", in any letter case.
absl::StatusOr<DType> ParseDType(std::string_view text);

using Shape = std::vector<int64_t>;
inline constexpr size_t kMaxRank = 64;

// A tensor's size in bytes. Refuses negative dimensions, overflow, and sub-byte elements that do
// not fill a whole number of bytes.
absl::StatusOr<uint64_t> ByteSize(DType dtype, std::span<const int64_t> shape);

// "[2,3]"
std::string Describe(std::span<const int64_t> shape);

// A dtype and a shape. Shapes count elements, so F4's last dimension is twice LibTorch's.
struct TensorType {
  DType dtype = DType::kF32;
  Shape shape;

  bool operator==(const TensorType&) const = default;
};

// "F32[2,3]"
std::string Describe(const TensorType& type);

}  // namespace torchd
