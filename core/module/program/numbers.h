// Python's arithmetic on ints, floats and bools, which a program's graph and its guards both use.
// Internal to core/module/program.
#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <string_view>

#include "c10/core/Scalar.h"

namespace torchd {

// An operation reads only as many of these as it takes.
using NumberOperands = std::array<c10::Scalar, 3>;

struct NumberOperation {
  std::string_view names;  // in Python's text, in a graph and in SymPy, with spaces between them
  size_t arity;
  // Throws where Python would raise, and where an int would pass 64 bits.
  c10::Scalar (*apply)(const NumberOperands&);
};

// The index of the operation with this name, such as "+", "_operator.add" or "Add".
std::optional<size_t> FindNumberOperation(std::string_view name);
const NumberOperation& NumberOperationAt(size_t index);

}  // namespace torchd
