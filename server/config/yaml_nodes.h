// Walks YAML, with errors that name the line.
#pragma once

#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "yaml-cpp/yaml.h"

#include "core/base/status.h"

namespace torchd {

// Adds the node's line to an error, if the node was parsed from YAML text.
absl::Status At(const YAML::Node& node, const absl::Status& status);
absl::Status Expected(const YAML::Node& node, std::string_view key, std::string_view what);

// Calls `visit` with each key and value of a mapping. An empty value counts as an empty mapping.
absl::Status ForEachKey(
    const YAML::Node& node, std::string_view name,
    absl::FunctionRef<absl::Status(const YAML::Node&, const YAML::Node&)> visit);

// A list's members. A single value counts as a list with one member.
std::vector<YAML::Node> Members(const YAML::Node& node);

}  // namespace torchd
