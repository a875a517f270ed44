#include "core/checkpoint/name_matching.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"

#include "core/base/text.h"

namespace torchd {
namespace {

constexpr int kMaxWrappers = 3;
constexpr size_t kMaxPrefixes = 4;
constexpr size_t kMaxPrefixSize = 256;

bool AllDistinct(const std::vector<std::string>& names) {
  return absl::flat_hash_set<std::string_view>(names.begin(), names.end()).size() == names.size();
}

// Removes `segment` from every position in each name.
Spelling WithoutSegment(Spelling spelling, std::string_view segment) {
  bool found = false;
  for (std::string& name : spelling.names) {
    std::string dotted = absl::StrCat(".", name);
    while (absl::StrReplaceAll({{absl::StrCat(".", segment), "."}}, &dotted) > 0) found = true;
    name = dotted.substr(1);
  }
  if (found) spelling.dropped.emplace_back(segment);
  return spelling;
}

Spelling Stripped(Spelling spelling, const std::string& prefix) {
  for (std::string& name : spelling.names) {
    if (name.starts_with(prefix)) name.erase(0, prefix.size());
  }
  spelling.dropped.push_back(prefix);
  return spelling;
}

// The wrapper that the names start with, or "".
std::string LeadingWrapper(const std::vector<std::string>& names, bool any_common_prefix) {
  if (names.empty()) return "";
  std::string prefix = names[0].substr(0, names[0].find('.') + 1);
  const auto has = [](std::string_view start) {
    return [start](const std::string& name) { return name.starts_with(start); };
  };
  if (any_common_prefix && !prefix.empty() && std::ranges::all_of(names, has(prefix)))
    return prefix;
  for (const std::string_view known : {"module.", "model."}) {
    if (std::ranges::any_of(names, has(known))) return std::string(known);
  }
  return "";
}

}  // namespace

std::vector<Spelling> Spellings(const std::vector<std::string>& names, bool any_common_prefix) {
  std::vector<Spelling> spellings = {{.names = names}};
  const auto offer = [&](const Spelling& spelling) {
    if (std::ranges::count(spellings, spelling.names, &Spelling::names) == 0 &&
        AllDistinct(spelling.names)) {
      spellings.push_back(spelling);
    }
  };
  Spelling spelling = WithoutSegment(spellings[0], "_orig_mod.");
  for (int layer = 0; layer <= kMaxWrappers; ++layer) {
    offer(spelling);
    offer(WithoutSegment(spelling, "module."));
    const std::string wrapper = LeadingWrapper(spelling.names, any_common_prefix);
    if (wrapper.empty()) break;
    spelling = Stripped(std::move(spelling), wrapper);
  }
  return spellings;
}

std::vector<std::string> PrefixesBefore(const std::vector<std::string>& wanted,
                                        const std::vector<std::string>& names) {
  const absl::flat_hash_set<std::string_view> known(wanted.begin(), wanted.end());
  std::map<std::string_view, size_t> counts;
  size_t most = 0;
  for (const std::string_view name : names) {
    size_t end = 0;
    do {
      if (known.contains(name.substr(end))) most = std::max(most, ++counts[name.substr(0, end)]);
      end = name.find('.', end) + 1;
    } while (end != 0 && end < kMaxPrefixSize);
  }
  std::vector<std::string> prefixes;
  for (const auto& [prefix, count] : counts) {
    if (2 * count > most) prefixes.emplace_back(prefix);
  }
  std::ranges::stable_sort(prefixes, std::greater(),
                           [&](const std::string& prefix) { return counts[prefix]; });
  prefixes.resize(std::min(prefixes.size(), kMaxPrefixes));
  return prefixes;
}

std::optional<Spelling> WithoutPrefix(Spelling spelling, const std::string& prefix) {
  spelling = Stripped(std::move(spelling), prefix);
  return AllDistinct(spelling.names) ? std::optional(std::move(spelling)) : std::nullopt;
}

std::string DidYouMeanTensor(const std::string& name, const std::vector<std::string>& candidates) {
  const auto words_of = [](const std::string& text) -> std::vector<std::string> {
    return absl::StrSplit(absl::AsciiStrToLower(text), absl::ByAnyChar("._"));
  };
  const auto is_slip = [](const std::string& word, const std::string& meant) {
    const auto is_plain = [](const std::string& each) {
      return each.size() > 3 && std::ranges::all_of(each, absl::ascii_isalpha);
    };
    return is_plain(word) && is_plain(meant) && word[0] == meant[0] &&
           !DidYouMean(word, {&meant, 1}).empty();
  };
  const std::vector<std::string> words = words_of(name);
  for (const std::string& candidate : candidates) {
    const std::vector<std::string> meant = words_of(candidate);
    if (meant.size() != words.size()) continue;
    const auto [word, other] = std::ranges::mismatch(words, meant);
    if (word == words.end() ||
        (is_slip(*word, *other) && std::equal(word + 1, words.end(), other + 1)))
      return absl::StrCat(" (did you mean ", Quote(candidate), "?)");
  }
  return "";
}

Spelling Renamed(Spelling spelling, const std::map<std::string, std::string>& rules) {
  for (std::string& name : spelling.names) {
    std::string best = name;
    size_t longest = 0;
    for (const auto& [pattern, replacement] : rules) {
      if (pattern.size() <= longest) continue;
      if (std::optional<std::string> rewritten = Rewrite(pattern, replacement, name)) {
        best = *std::move(rewritten);
        longest = pattern.size();
      }
    }
    if (best != name) spelling.renamed.push_back(std::exchange(name, best));
  }
  return spelling;
}

std::string ModernName(const std::string& name) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 4> kRenames = {{
      {"LayerNorm.gamma", "LayerNorm.weight"},
      {"LayerNorm.beta", "LayerNorm.bias"},
      {"weight_g", "parametrizations.weight.original0"},
      {"weight_v", "parametrizations.weight.original1"},
  }};
  for (const auto& [old_end, new_end] : kRenames) {
    if (name == old_end || absl::EndsWith(name, absl::StrCat(".", old_end))) {
      return absl::StrCat(name.substr(0, name.size() - old_end.size()), new_end);
    }
  }
  return name;
}

}  // namespace torchd
