#pragma once

#include <exception>
#include <string>
#include <string_view>

#include "nlohmann/json.hpp"

#include "core/base/status.h"

namespace torchd {

// Parses untrusted JSON. Nesting is limited, because copying and printing a value recurse.
absl::StatusOr<nlohmann::json> ParseJson(std::string_view text);

// Also takes the bare NaN, Infinity and -Infinity that Python writes. Each becomes a string.
absl::StatusOr<nlohmann::json> ParsePythonJson(std::string_view text);

// The message of an exception from the JSON library, without its "[json.exception...]" prefix.
std::string CauseOf(const std::exception& error);

// Refuses a stored document with a key that this release does not know, and so would drop.
// `understood` is the document after this release has parsed it and serialised it again.
absl::Status CheckUnderstood(const nlohmann::json& stored, const nlohmann::json& understood);

}  // namespace torchd
