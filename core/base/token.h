#pragma once

#include <algorithm>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"

namespace torchd {

// The bearer token in `text`, without a BOM or surrounding whitespace. Errors never quote it.
inline absl::StatusOr<std::string> TokenIn(std::string_view text) {
  text = absl::StripAsciiWhitespace(absl::StripPrefix(text, "\xef\xbb\xbf"));
  if (text.empty() || !std::ranges::all_of(text, absl::ascii_isgraph))
    return absl::InvalidArgumentError("a token is one word of printable ASCII");
  return std::string(text);
}

}  // namespace torchd
