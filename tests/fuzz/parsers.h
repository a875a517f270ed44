// Each parser of ours, as a function of bytes. It may refuse them, but never crash, hang or throw.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "absl/status/status.h"

namespace torchd::test {

using Parser = absl::Status (*)(std::string_view input);

const std::map<std::string, Parser>& Parsers();

}  // namespace torchd::test
