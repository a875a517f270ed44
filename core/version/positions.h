// Triton's ways of naming a method's values: by position, or by the keys of a lone dict.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/module/signature.h"

namespace torchd {

// The 1 of "INPUT__1".
std::optional<size_t> PositionIn(std::string_view name);

// The name of the value at a position; empty if there is none. A list of scalars counts as one
// value, called "NAME.*". If the only value is a list of tensors, each tensor has a position.
std::string NameAt(const std::vector<ValueSpec>& specs, size_t position);

// If all the values are the tensors of one dict, its pattern; or else null.
const ValueSpec* LoneDict(const std::vector<ValueSpec>& specs);

// The spec of a list of ints, floats, bools or strings with this name, or null.
const ValueSpec* FindScalarList(const std::vector<ValueSpec>& specs, std::string_view name);

// `pattern` with its final '*' replaced by `key`. REQUIRES: `pattern` ends in '*'.
inline std::string MemberOf(std::string_view pattern, std::string_view key) {
  return std::string(pattern.substr(0, pattern.size() - 1)).append(key);
}

}  // namespace torchd
