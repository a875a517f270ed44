#pragma once

#include <algorithm>
#include <string>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"

#include "core/base/status.h"

namespace torchd {

// The bearer token in `text`, without a BOM or surrounding whitespace. Errors never quote it.
inline absl::StatusOr<std::string> TokenIn(std::string_view text) {
  text = absl::StripAsciiWhitespace(absl::StripPrefix(text, "\xef\xbb\xbf"));
  if (text.empty() || !std::ranges::all_of(text, absl::ascii_isgraph))
    return InvalidArgument("a token is one word of printable ASCII");
  return std::string(text);
}

}  // namespace torchd
