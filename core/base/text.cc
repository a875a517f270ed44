#include "core/base/text.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "simdjson.h"

namespace torchd {
namespace {

constexpr size_t kMaxQuotedBytes = 200;

// The length of the printable character that starts `text`, or 0.
size_t PrintableLength(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return lead >= 0x20 && lead != 0x7f ? 1 : 0;
  const std::string_view character = text.substr(0, std::countl_one(lead));
  const auto is_within = [&](std::string_view first, std::string_view last) {
    return character >= first && character <= last;
  };
  // The C1 controls, then the characters that break a line or change its direction: U+2028 to
  // U+202E, and U+2066 to U+2069.
  const bool is_control = is_within("\xc2\x80", "\xc2\x9f") ||
                          is_within("\xe2\x80\xa8", "\xe2\x80\xae") ||
                          is_within("\xe2\x81\xa6", "\xe2\x81\xa9");
  return IsUtf8(character) && !is_control ? character.size() : 0;
}

size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const bool same = absl::ascii_tolower(letter) == absl::ascii_tolower(b[j - 1]);
      const size_t best = std::min({row[j] + 1, row[j - 1] + 1, diagonal + (same ? 0 : 1)});
      diagonal = std::exchange(row[j], best);
    }
  }
  return row.back();
}

}  // namespace

std::string Printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const size_t length = PrintableLength(text);
    if (length > 0) {
      result.append(text.substr(0, length));
    } else if (text[0] == '\n') {
      result.append("\\n");
    } else {
      absl::StrAppendFormat(&result, "\\x%02x", static_cast<unsigned char>(text[0]));
    }
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return result;
}

std::string OnOneLine(std::string_view message) {
  return absl::StrReplaceAll(message, {{":\n  ", ": "}, {"\n  ", "; "}});
}

bool IsUtf8(std::string_view text) { return simdjson::validate_utf8(text); }

std::string Quote(std::string_view name) {
  return absl::StrCat("'", Printable(name.substr(0, kMaxQuotedBytes)),
                      name.size() > kMaxQuotedBytes ? "...'" : "'");
}

std::string QuoteList(std::span<const std::string> names, size_t limit) {
  if (names.empty()) return "none";
  std::string result;
  for (const std::string& name : names.first(std::min(limit, names.size()))) {
    absl::StrAppend(&result, result.empty() ? "" : ", ", Quote(name));
  }
  if (names.size() > limit) absl::StrAppend(&result, " and ", names.size() - limit, " more");
  return result;
}

std::string DidYouMean(std::string_view name, std::span<const std::string> candidates) {
  if (name.size() > kMaxQuotedBytes) return "";
  const std::string* nearest = nullptr;
  size_t bound = std::max<size_t>(name.size() / 3, name.size() > 3 ? 2 : 1) + 1;
  for (const std::string& candidate : candidates) {
    if (candidate.size() > name.size() + bound) continue;
    if (const size_t distance = EditDistance(name, candidate); distance < bound) {
      bound = distance;
      nearest = &candidate;
    }
  }
  return nearest == nullptr ? "" : absl::StrCat(" (did you mean ", Quote(*nearest), "?)");
}

std::string HumanBytes(uint64_t bytes) {
  if (bytes < 1024) return absl::StrCat(bytes, " B");
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB"};
  double value = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; value >= 1024 && unit + 1 < kUnits.size(); ++unit) value /= 1024;
  return absl::StrFormat("%.1f %s", value, kUnits[unit]);
}

bool MatchesPattern(std::string_view pattern, std::string_view text) {
  size_t star = pattern.find('*');
  if (star == std::string_view::npos) return pattern == text;
  if (!text.starts_with(pattern.substr(0, star))) return false;
  text.remove_prefix(star);
  pattern.remove_prefix(star + 1);
  while ((star = pattern.find('*')) != std::string_view::npos) {
    const size_t found = text.find(pattern.substr(0, star));
    if (found == std::string_view::npos) return false;
    text.remove_prefix(found + star);
    pattern.remove_prefix(star + 1);
  }
  return text.ends_with(pattern);
}

bool MatchesAny(std::span<const std::string> patterns, std::string_view text) {
  return std::ranges::any_of(
      patterns, [&](const std::string& pattern) { return MatchesPattern(pattern, text); });
}

std::optional<std::string> Rewrite(std::string_view pattern, std::string_view replacement,
                                   std::string_view text) {
  if (!MatchesPattern(pattern, text)) return std::nullopt;
  const std::vector<std::string_view> fixed = absl::StrSplit(pattern, '*');
  const std::vector<std::string_view> written = absl::StrSplit(replacement, '*');
  std::string result(written[0]);
  text.remove_prefix(fixed[0].size());
  for (size_t i = 1; i < fixed.size() && i < written.size(); ++i) {
    const size_t end = i + 1 < fixed.size() ? text.find(fixed[i]) : text.size() - fixed[i].size();
    absl::StrAppend(&result, text.substr(0, end), written[i]);
    text.remove_prefix(end + fixed[i].size());
  }
  return result;
}

bool NaturalLess(std::string_view a, std::string_view b) {
  // Each run of digits becomes its length, then itself without leading zeros.
  const auto key = [](std::string_view text) {
    std::string result;
    while (!text.empty()) {
      const size_t end = std::min(text.find_first_not_of("0123456789"), text.size());
      const size_t start = std::min(text.find_first_not_of('0'), end);
      if (end == 0) {
        result += text[0];
      } else {
        absl::StrAppendFormat(&result, "%04d%s", end - start, text.substr(start, end - start));
      }
      text.remove_prefix(std::max<size_t>(end, 1));
    }
    return result;
  };
  return std::pair(key(a), a) < std::pair(key(b), b);
}

absl::Status CheckRelativeName(std::string_view name) {
  const std::vector<std::string_view> parts = absl::StrSplit(name, '/');
  if (name.size() > 1024 || Printable(name) != name || std::ranges::count(parts, "") > 0 ||
      std::ranges::count(parts, "..") > 0) {
    return InvalidArgument("the file name ", Quote(name),
                           " must be printable and relative, without '..'");
  }
  return absl::OkStatus();
}

bool MatchesMemberOf(std::string_view pattern, std::string_view name) {
  for (size_t dot = pattern.find('.'); dot != std::string_view::npos;
       dot = pattern.find('.', dot + 1)) {
    if (MatchesPattern(pattern.substr(0, dot), name)) return true;
  }
  return false;
}

absl::Status Annotate(const absl::Status& status, std::string_view context) {
  if (status.ok()) return status;
  return Reword(status, absl::StrCat(context, ": ", status.message()));
}

}  // namespace torchd
