// The Open Inference Protocol has one type of value: a tensor of numbers or of strings.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/status.h"
#include "core/module/signature.h"
#include "core/module/value.h"

namespace torchd::oip {

struct Tensor {
  std::string name;
  std::optional<DType> dtype;  // nullopt for strings
  Shape shape;
  at::Tensor numbers;  // dense
  std::vector<std::string> strings;
  std::string kind;

  size_t count() const { return dtype ? numbers.numel() : strings.size(); }
};

// Checks the datatype and shape. Fill or Adopt then supplies the elements.
absl::StatusOr<Tensor> StartTensor(std::string_view name, std::string_view datatype,
                                   std::span<const int64_t> shape);

// Sets the elements from the protocol's binary form.
absl::Status Fill(std::string_view raw, Tensor& tensor);

// Like Fill, but a large tensor takes ownership of `raw` instead of copying it.
absl::Status Adopt(std::string raw, Tensor& tensor);

// Fails unless the tensor's shape has `count` elements.
absl::Status CheckCount(const Tensor& tensor, size_t count);

void AppendRaw(const Tensor& tensor, std::string& out);
size_t RawSize(const Tensor& tensor);

// An int, float, bool or string.
absl::StatusOr<Value> ElementOf(const Tensor& tensor, size_t index);

// Joins scalars into a 1-D tensor. REQUIRES: `type` is a scalar type, and every value has it.
absl::StatusOr<Tensor> Gather(std::string name, ValueType type,
                              std::span<const NamedValue> scalars);

// The dtype of the tensor that Gather makes for `type`; nullopt for strings.
std::optional<DType> DTypeOfScalars(ValueType type);

// Triton's classification extension: the largest `count` of each row, or of the whole tensor, as
// "VALUE:INDEX" or "VALUE:INDEX:LABEL".
absl::StatusOr<Tensor> TopClasses(const Tensor& scores, size_t count, bool by_row,
                                  std::span<const std::string> labels);

}  // namespace torchd::oip
