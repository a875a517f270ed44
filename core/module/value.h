// What a method takes and gives. Containers are flattened: each member has a dotted name.
#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "ATen/core/Tensor.h"
#include "absl/status/statusor.h"

#include "core/format/array.h"

namespace torchd {

// std::monostate is Python's None.
using Value = std::variant<std::monostate, at::Tensor, int64_t, double, bool, std::string>;

struct NamedValue {
  std::string name;
  Value value;
  std::string kind;  // the name of a tensor's kind; used outside a run

  // Null if the value is not a tensor.
  at::Tensor* tensor() { return std::get_if<at::Tensor>(&value); }
  const at::Tensor* tensor() const { return std::get_if<at::Tensor>(&value); }
};
using Values = std::vector<NamedValue>;

// An empty list or dict has no members to name, so it is sent as None under "NAME.*".
inline bool MarksEmpty(const NamedValue& input, const std::string& container) {
  return input.value.index() == 0 && input.name == container + ".*";
}

// "F32[1,64]", "an int", "None"
std::string Describe(const Value& value);

// Both copy the tensors' data.
absl::StatusOr<Values> FromPlain(const PlainValues& plain);
absl::StatusOr<PlainValues> ToPlain(const Values& values);

}  // namespace torchd
