// Parses YAML text, working around yaml-cpp's bugs.
#pragma once

#include <string>
#include <vector>

#include "yaml-cpp/yaml.h"

namespace torchd {

// yaml-cpp misreads a line that ends in a lone CR. Other encodings than UTF-8 are left for yaml-cpp
// to decode, as a byte of theirs may only look like a CR.
std::string WithPlainLineEnds(const std::string& text);

// The documents that are not empty. Throws YAML::Exception.
std::vector<YAML::Node> LoadDocuments(const std::string& text);

}  // namespace torchd
