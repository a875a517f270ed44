// The inputs and outputs in torchd.yaml's samples and gates. Internal to server/config.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "yaml-cpp/yaml.h"

#include "core/base/status.h"
#include "core/format/array.h"
#include "server/config/config_yaml.h"

namespace torchd {

// A mapping from names to values, each inline or in a file. `role` is for errors: "sample input".
absl::StatusOr<PlainValues> ReadValues(const YAML::Node& node, std::string_view role,
                                       const std::map<std::string, DType>& dtypes,
                                       FileReader read_file);

}  // namespace torchd
