// Inputs and outputs as plain data, for code that has no LibTorch.
#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "core/format/dtype.h"

namespace torchd {

// A tensor's elements: row-major and little-endian.
struct Array {
  TensorType type;
  std::string data;

  bool operator==(const Array&) const = default;
};

// std::monostate is Python's None.
using PlainValue = std::variant<std::monostate, Array, int64_t, double, bool, std::string>;

struct NamedPlainValue {
  std::string name;
  PlainValue value;
  std::string kind;  // a tensor's; empty if it has none

  bool operator==(const NamedPlainValue&) const = default;
};
using PlainValues = std::vector<NamedPlainValue>;

}  // namespace torchd
