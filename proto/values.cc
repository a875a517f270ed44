#include "proto/values.h"

#include <utility>

#include "absl/strings/str_cat.h"

#include "core/base/status.h"
#include "core/base/text.h"

namespace torchd {

// The two enums are in the same order, after DTYPE_UNSPECIFIED.
static_assert(v1::DType_MAX == kDTypeCount);

v1::DType ToProto(DType dtype) { return static_cast<v1::DType>(static_cast<int>(dtype) + 1); }

absl::StatusOr<DType> FromProto(v1::DType dtype) {
  if (dtype == v1::DTYPE_UNSPECIFIED)
    return InvalidArgument("it has no dtype; expected one such as DTYPE_F32");
  if (!v1::DType_IsValid(dtype))
    return InvalidArgument("its dtype, number ", dtype, ", is unknown");
  return static_cast<DType>(dtype - 1);
}

absl::StatusOr<TensorType> CheckedTypeOf(const v1::Tensor& tensor) {
  ABSL_ASSIGN_OR_RETURN(const DType dtype, FromProto(tensor.dtype()));
  ABSL_ASSIGN_OR_RETURN(const uint64_t size, ByteSize(dtype, tensor.shape()));
  TensorType type{dtype, {tensor.shape().begin(), tensor.shape().end()}};
  if (size != tensor.data().size()) {
    return InvalidArgument("it has ", tensor.data().size(), " bytes; expected ", size, " for ",
                           Describe(type));
  }
  return type;
}

v1::Value ToProto(const NamedPlainValue& value) {
  v1::Value proto;
  proto.set_name(value.name);
  ScalarToProto(value.value, proto);
  if (const auto* array = std::get_if<Array>(&value.value)) {
    v1::Tensor& tensor = *proto.mutable_tensor();
    tensor.set_dtype(ToProto(array->type.dtype));
    tensor.mutable_shape()->Assign(array->type.shape.begin(), array->type.shape.end());
    tensor.set_data(array->data);
    tensor.set_kind(value.kind);
  }
  return proto;
}

absl::StatusOr<NamedPlainValue> FromProto(const v1::Value& value) {
  NamedPlainValue plain{.name = std::string(value.name())};
  ScalarFromProto(value, plain.value);
  if (value.has_tensor()) {
    absl::StatusOr<TensorType> type = CheckedTypeOf(value.tensor());
    if (!type.ok()) return Annotate(type.status(), absl::StrCat("tensor ", Quote(value.name())));
    plain.value = Array{*std::move(type), std::string(value.tensor().data())};
    plain.kind = value.tensor().kind();
  }
  return plain;
}

}  // namespace torchd
