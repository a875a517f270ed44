// A size or stride in a package's source, such as "2L*s23". Internal to core/module/aoti.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/status.h"

namespace torchd {

using Symbols = std::map<std::string, int64_t>;

struct SizeExpression {
  std::function<int64_t(const Symbols&)> evaluate;  // REQUIRES: all of `symbols` are there
  std::set<std::string> symbols;
};

// Parses the members of a C++ list, without its braces.
absl::StatusOr<std::vector<SizeExpression>> ParseSizeExpressions(std::string_view text);

}  // namespace torchd
