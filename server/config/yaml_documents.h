// Parses YAML text, working around yaml-cpp's bugs.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "yaml-cpp/yaml.h"

namespace torchd {

// Refuses text whose lines end in a lone CR, as yaml-cpp would misread their indentation.
absl::Status CheckLineEnds(std::string_view text);

// The documents that are not empty. Throws YAML::Exception.
std::vector<YAML::Node> LoadDocuments(const std::string& text);

}  // namespace torchd
