// The ways in which savers and wrappers change a state dict's names.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace torchd {

// One way to normalise a list of names. It changes every name alike, and keeps them distinct.
struct Spelling {
  std::vector<std::string> names;
  std::vector<std::string> dropped;  // what was taken out, such as "module."
  std::vector<std::string> renamed;  // the original names that a rename rule changed
};

// The names as they are, then without each further layer of wrapper: torch.compile's,
// DataParallel's and Lightning's. With `any_common_prefix`, a prefix that all names share counts as
// a wrapper too.
std::vector<Spelling> Spellings(const std::vector<std::string>& names, bool any_common_prefix);

// The prefixes, such as "net." or "", under which `names` has the most of `wanted`; the best first.
std::vector<std::string> PrefixesBefore(const std::vector<std::string>& wanted,
                                        const std::vector<std::string>& names);

// Removes `prefix` from the names that have it. Nullopt if two names would then be equal.
std::optional<Spelling> WithoutPrefix(Spelling spelling, const std::string& prefix);

// " (did you mean 'x'?)" if `name` is one of `candidates` with a slip of the pen in one word, or
// else empty. Names that are merely near, as a query's and a key's are, belong to other tensors.
std::string DidYouMeanTensor(const std::string& name, const std::vector<std::string>& candidates);

// Rewrites each name by the longest of the patterns in `rules` that matches it.
Spelling Renamed(Spelling spelling, const std::map<std::string, std::string>& rules);

// Maps an old LayerNorm or weight-norm name to its current name. Other names are unchanged.
std::string ModernName(const std::string& name);

}  // namespace torchd
