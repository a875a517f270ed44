// Parses YAML text, working around yaml-cpp's bugs.
#pragma once

#include <string>
#include <vector>

#include "yaml-cpp/yaml.h"

namespace torchd {

// yaml-cpp knows no line that ends in a lone CR. UTF-16 is left to it.
std::string WithPlainLineEnds(const std::string& text);

// The documents that are not empty. Throws YAML::Exception.
std::vector<YAML::Node> LoadDocuments(const std::string& text);

}  // namespace torchd
