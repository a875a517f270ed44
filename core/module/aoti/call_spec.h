// The names of a package's inputs and outputs, from its call spec. Internal to core/module/aoti.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/base/status.h"

namespace torchd {

struct Leaf {
  std::string name;
  std::string path;  // see ValueSpec::call_path
};

// Both return the leaves in the compiled code's order, and may throw. The spec does not name
// positional arguments, so a single one is "input", and several are "input.0", "input.1".
absl::StatusOr<std::vector<Leaf>> ArgumentsOf(std::string_view in_spec);
absl::StatusOr<std::vector<Leaf>> ResultsOf(std::string_view out_spec);

}  // namespace torchd
