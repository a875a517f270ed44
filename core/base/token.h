#pragma once

#include <algorithm>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"

namespace torchd {

// A bearer token, without what an editor or `echo` puts around it. The error does not quote it.
inline absl::StatusOr<std::string> TokenIn(std::string_view text) {
  text = absl::StripAsciiWhitespace(absl::StripPrefix(text, "\xef\xbb\xbf"));
  if (text.empty() || !std::ranges::all_of(text, absl::ascii_isgraph))
    return absl::InvalidArgumentError("a token is one word of printable ASCII");
  return std::string(text);
}

}  // namespace torchd
