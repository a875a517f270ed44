// Helpers for error messages, which often hold names that users chose.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/status.h"

namespace torchd {

// `text` as valid UTF-8 on one line: control characters and stray bytes become escapes.
std::string Printable(std::string_view text);

// A message that lists its causes on indented lines, as one line.
std::string OnOneLine(std::string_view message);

bool IsUtf8(std::string_view text);

// Printable(name) in single quotes, shortened if it is very long.
std::string Quote(std::string_view name);

// "'a', 'b' and 3 more", or "none".
std::string QuoteList(std::span<const std::string> names, size_t limit = 8);

// The name of each item, as in NamesOf(specs, &ValueSpec::name) or NamesOf(std::views::keys(map)).
template <typename Name = std::identity>
std::vector<std::string> NamesOf(const auto& items, Name name = {}) {
  std::vector<std::string> names;
  names.reserve(items.size());
  for (const auto& item : items) names.push_back(std::invoke(name, item));
  return names;
}

// " (did you mean 'x'?)" for the candidate nearest to `name`; empty if none is near.
std::string DidYouMean(std::string_view name, std::span<const std::string> candidates);

// "512 B", "1.5 MiB".
std::string HumanBytes(uint64_t bytes);

// Whether `text` matches `pattern`, in which '*' stands for any run of characters.
bool MatchesPattern(std::string_view pattern, std::string_view text);
bool MatchesAny(std::span<const std::string> patterns, std::string_view text);

// Rewrite("h.*.w", "layer.*.weight", "h.3.w") is "layer.3.weight". Nullopt if `text` does not
// match.
std::optional<std::string> Rewrite(std::string_view pattern, std::string_view replacement,
                                   std::string_view text);

// Compares runs of digits as numbers, so that "step-9" is before "step-10".
bool NaturalLess(std::string_view a, std::string_view b);

// Refuses a file name that could lead out of its folder: an absolute one, or one with "..".
absl::Status CheckRelativeName(std::string_view name);

// Whether `pattern` can match a member of the container `name`, at any depth.
bool MatchesMemberOf(std::string_view pattern, std::string_view name);

// `status` with "`context`: " before its message. OK stays OK.
absl::Status Annotate(const absl::Status& status, std::string_view context);

}  // namespace torchd
