// The names of inputs and outputs, from the call specs that torch.export writes. Internal to
// core/module.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/status.h"

namespace torchd {

struct Leaf {
  std::string name;
  std::string path;  // see ValueSpec::call_path
};

// What an exported program records beside its call specs. A package does not.
struct CallNames {
  std::vector<std::string> arguments;
  std::map<std::string, std::vector<std::string>> fields;  // by a named tuple's class
};

// Both return the leaves in the code's order, and may throw. If positional arguments have no names,
// a single one is "input", and several are "input.0", "input.1".
absl::StatusOr<std::vector<Leaf>> ArgumentsOf(std::string_view in_spec,
                                              const CallNames& names = {});
absl::StatusOr<std::vector<Leaf>> ResultsOf(std::string_view out_spec, const CallNames& names = {});

}  // namespace torchd
