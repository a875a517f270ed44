// Between the wire's values and plain ones.
#pragma once

#include <string>

#include "absl/status/statusor.h"

#include "core/format/array.h"
#include "torchd/v1/value.pb.h"

namespace torchd {

v1::DType ToProto(DType dtype);
absl::StatusOr<DType> FromProto(v1::DType dtype);

// The tensor's type, after checking that its data has the size that the type needs.
absl::StatusOr<TensorType> CheckedTypeOf(const v1::Tensor& tensor);

v1::Value ToProto(const NamedPlainValue& value);
absl::StatusOr<NamedPlainValue> FromProto(const v1::Value& value);

// For variants with PlainValue's scalar alternatives; tensors are left to the caller.
template <typename Variant>
void ScalarToProto(const Variant& value, v1::Value& proto) {
  if (const auto* number = std::get_if<int64_t>(&value)) proto.set_int_value(*number);
  if (const auto* number = std::get_if<double>(&value)) proto.set_float_value(*number);
  if (const auto* truth = std::get_if<bool>(&value)) proto.set_bool_value(*truth);
  if (const auto* text = std::get_if<std::string>(&value)) proto.set_string_value(*text);
}

template <typename Variant>
void ScalarFromProto(const v1::Value& proto, Variant& value) {
  if (proto.has_int_value()) value = proto.int_value();
  if (proto.has_float_value()) value = proto.float_value();
  if (proto.has_bool_value()) value = proto.bool_value();
  if (proto.has_string_value()) value = std::string(proto.string_value());
}

}  // namespace torchd
