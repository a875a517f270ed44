#include "core/tensor/convert.h"

#include <algorithm>
#include <array>

#include "ATen/EmptyTensor.h"

#include "core/tensor/errors.h"

namespace torchd {
namespace {

using enum at::ScalarType;

// Indexed by DType.
constexpr std::array<at::ScalarType, kDTypeCount> kScalarTypes = {Bool,
                                                                  Float4_e2m1fn_x2,
                                                                  Undefined,
                                                                  Undefined,
                                                                  Byte,
                                                                  Char,
                                                                  Float8_e5m2,
                                                                  Float8_e4m3fn,
                                                                  Float8_e8m0fnu,
                                                                  Float8_e4m3fnuz,
                                                                  Float8_e5m2fnuz,
                                                                  Short,
                                                                  UInt16,
                                                                  Half,
                                                                  BFloat16,
                                                                  Int,
                                                                  UInt32,
                                                                  Float,
                                                                  ComplexFloat,
                                                                  Double,
                                                                  Long,
                                                                  UInt64,
                                                                  ComplexHalf,
                                                                  ComplexDouble};

}  // namespace

at::ScalarType ToScalarType(DType dtype) { return kScalarTypes[static_cast<size_t>(dtype)]; }

absl::StatusOr<TensorType> TypeOf(const at::Tensor& tensor) {
  if (!tensor.defined()) return InvalidArgument("it is an undefined tensor");
  if (tensor.layout() != at::kStrided || tensor.is_nested())
    return InvalidArgument("it is not a dense tensor");
  const auto* found = std::ranges::find(kScalarTypes, tensor.scalar_type());
  if (found == kScalarTypes.end()) {
    return InvalidArgument("its dtype, ", c10::toString(tensor.scalar_type()),
                           ", is not one that torchd can store or send");
  }
  TensorType type{static_cast<DType>(found - kScalarTypes.begin()), tensor.sizes().vec()};
  if (type.dtype == DType::kF4) {
    if (type.shape.empty()) type.shape = Shape{1};
    type.shape.back() *= 2;
  }
  return type;
}

absl::StatusOr<at::Tensor> MakeTensor(const TensorType& type,
                                      absl::FunctionRef<absl::Status(std::span<char>)> fill) {
  ABSL_ASSIGN_OR_RETURN(const uint64_t size, ByteSize(type.dtype, type.shape));
  const at::ScalarType scalar_type = ToScalarType(type.dtype);
  if (scalar_type == Undefined) return InvalidArgument("LibTorch has no dtype ", Name(type.dtype));
  c10::DimVector sizes(type.shape.begin(), type.shape.end());
  if (type.dtype == DType::kF4) {
    if (sizes.back() % 2 != 0) return InvalidArgument("an F4 tensor's last dimension must be even");
    sizes.back() /= 2;
  }
  return CatchErrors([&]() -> absl::StatusOr<at::Tensor> {
    at::Tensor tensor = at::detail::empty_cpu(sizes, scalar_type);
    const std::span<char> bytes(static_cast<char*>(tensor.mutable_data_ptr()), size);
    ABSL_RETURN_IF_ERROR(fill(bytes));
    if (type.dtype == DType::kBool) {
      for (char& byte : bytes) byte = byte != 0 ? 1 : 0;
    }
    return tensor;
  });
}

at::Tensor Dense(const at::Tensor& tensor) {
  const bool strided = tensor.layout() == at::kStrided;
  if (strided && tensor.is_cpu() && tensor.is_contiguous() && !tensor.is_conj() &&
      !tensor.is_neg()) {
    return tensor;
  }
  return (strided ? tensor : tensor.to_dense()).cpu().resolve_conj().resolve_neg().contiguous();
}

std::string_view BytesOf(const at::Tensor& dense) {
  return {static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()};
}

absl::StatusOr<at::Tensor> ToTensor(const Array& array) {
  return MakeTensor(array.type, [&](std::span<char> bytes) {
    if (bytes.size() != array.data.size()) {
      return InvalidArgument(Describe(array.type), " needs ", bytes.size(), " bytes, but has ",
                             array.data.size());
    }
    std::ranges::copy(array.data, bytes.begin());
    return absl::OkStatus();
  });
}

absl::StatusOr<Array> ToArray(const at::Tensor& tensor) {
  return CatchErrors([&]() -> absl::StatusOr<Array> {
    const at::Tensor dense = Dense(tensor);
    ABSL_ASSIGN_OR_RETURN(TensorType type, TypeOf(dense));
    return Array{std::move(type), std::string(BytesOf(dense))};
  });
}

}  // namespace torchd
