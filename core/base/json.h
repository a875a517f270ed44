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

// Refuses a stored document that has a key which `understood` lacks: a newer release wrote it, and
// this one would ignore or drop the key. `understood` is what was read from it, written out again.
absl::Status CheckUnderstood(const nlohmann::json& stored, const nlohmann::json& understood);

}  // namespace torchd
