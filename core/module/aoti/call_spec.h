// Names from a package's call spec. Internal to core/module/aoti.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace torchd {

// Each gives the leaves' names, in the order of the compiled code, and may throw. The spec has no
// names for positional arguments: a lone one is "input", and several are "input.0", "input.1".
absl::StatusOr<std::vector<std::string>> ArgumentNames(std::string_view in_spec);
absl::StatusOr<std::vector<std::string>> ResultNames(std::string_view out_spec);

}  // namespace torchd
