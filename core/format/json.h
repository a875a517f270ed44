#pragma once

#include <exception>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "nlohmann/json.hpp"

namespace torchd {

// Parses JSON that came from outside. Nesting is bounded, since copying and printing recurse.
absl::StatusOr<nlohmann::json> ParseJson(std::string_view text);

// What the JSON library threw, without its tag.
std::string CauseOf(const std::exception& error);

}  // namespace torchd
