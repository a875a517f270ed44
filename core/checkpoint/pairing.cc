#include "core/checkpoint/pairing.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"

#include "core/base/text.h"
#include "core/checkpoint/name_matching.h"
#include "core/format/r_layout.h"

namespace torchd {
namespace {

using Entries = std::vector<StoredTensor>;

// These tensors are not learned, and savers disagree on whether to write them.
bool IsBookkeeping(std::string_view name) {
  const std::string_view last = name.substr(name.rfind('.') + 1);
  return last == "position_ids" || last == "token_type_ids" || last == "num_batches_tracked" ||
         name == "n_averaged" || name == kRObject;
}

// Averaging or casting a whole state dict makes floats of its integers too.
bool IsSpoiledCounter(const TensorSpec& own, const StoredTensor& given) {
  return !own.is_parameter && IsBookkeeping(own.name) &&
         ClassOf(own.type.dtype) != DTypeClass::kFloat &&
         ClassOf(given.type.dtype) == DTypeClass::kFloat;
}

// Appends what the rules make of each of `spellings`.
void AddRenamed(const std::map<std::string, std::string>& rules, std::vector<Spelling>& spellings) {
  for (size_t i = 0, count = rules.empty() ? 0 : spellings.size(); i < count; ++i) {
    Spelling renamed = Renamed(spellings[i], rules);
    if (renamed.names != spellings[i].names) spellings.push_back(std::move(renamed));
  }
}

// The checkpoint's names without any prefix that leaves many of `wanted`.
std::vector<Spelling> Unwrapped(const Spelling& wanted, const std::vector<Spelling>& spellings) {
  std::vector<Spelling> unwrapped;
  for (const Spelling& spelling : spellings) {
    for (const std::string& prefix : PrefixesBefore(wanted.names, spelling.names)) {
      const std::optional<Spelling> bare =
          prefix.empty() ? std::nullopt : WithoutPrefix(spelling, prefix);
      if (bare && std::ranges::count(unwrapped, bare->names, &Spelling::names) == 0)
        unwrapped.push_back(*bare);
    }
  }
  return unwrapped;
}

class Pairing {
 public:
  Pairing(const StateSpec& spec, const Entries& entries, const FitOptions& options)
      : spec_(spec), entries_(entries), options_(options), extras_(options.optional) {
    extras_.insert(extras_.end(), options.ignore.begin(), options.ignore.end());
  }

  // Matches one spelling of the module's names with one spelling of the checkpoint's.
  Match Pair(const Spelling& wanted, const Spelling& offered, bool modernise) const {
    const auto key = [&](const std::string& name) { return modernise ? ModernName(name) : name; };
    absl::flat_hash_map<std::string, const TensorSpec*> module_names;
    for (size_t i = 0; i < spec_.tensors.size(); ++i)
      module_names.emplace(key(wanted.names[i]), &spec_.tensors[i]);
    Match match;
    std::vector<size_t> unused;
    absl::flat_hash_set<const ByteSource*> used;
    for (size_t i = 0; i < entries_.size(); ++i) {
      const auto found = module_names.find(key(offered.names[i]));
      if (found == module_names.end() || IsSpoiledCounter(*found->second, entries_[i]) ||
          !match.sources.emplace(found->second->name, &entries_[i]).second) {
        unused.push_back(i);
      } else if (entries_[i].data != nullptr) {
        used.insert(entries_[i].data.get());
      }
    }
    for (const size_t i : unused) {
      if (used.contains(entries_[i].data.get())) {
        match.ignored.push_back(entries_[i].name);  // another name for a tensor that is read
      } else {
        ClassifyExtra(entries_[i], offered.names[i], match);
      }
    }
    for (const TensorSpec& tensor : spec_.tensors) {
      if (!match.sources.contains(tensor.name)) ClassifyMissing(tensor, match);
    }
    const auto note = [&](std::string_view what, const std::vector<std::string>& items) {
      if (!items.empty()) match.notes.push_back(absl::StrCat(what, QuoteList(items)));
    };
    note("read the checkpoint's names without ", offered.dropped);
    note("read the module's names without ", wanted.dropped);
    note(options_.rename.empty() ? "took other names for the module's tensors: "
                                 : "renamed by the config's rules: ",
         offered.renamed);
    if (modernise)
      match.notes.emplace_back("matched old LayerNorm or weight-norm names to today's");
    return match;
  }

 private:
  void ClassifyExtra(const StoredTensor& entry, const std::string& respelled, Match& match) const {
    // Ignoring a tensor that is compiled into the code would mix its old values with new weights.
    const bool in_code = spec_.may_inline && IsInlinable(entry.type.shape) &&
                         !IsBookkeeping(entry.name) && std::ranges::count(extras_, entry.name) == 0;
    match.may_be_in_code |= in_code;
    const bool optional =
        !in_code && (IsBookkeeping(entry.name) || MatchesAny(extras_, entry.name) ||
                     MatchesAny(extras_, respelled) || MatchesAny(spec_.unused, respelled));
    (optional ? match.ignored : match.unknown).push_back(entry.name);
  }

  void ClassifyMissing(const TensorSpec& tensor, Match& match) const {
    const auto has_source = [&](const std::string& name) { return match.sources.contains(name); };
    if (std::ranges::any_of(tensor.filled_by, has_source)) {
      match.tied.push_back(tensor.name);
    } else if (options_.partial) {
      return;
    } else if (!tensor.is_parameter &&
               (IsBookkeeping(tensor.name) || MatchesAny(options_.optional, tensor.name))) {
      match.kept.push_back(tensor.name);
    } else if (tensor.optional) {
      match.absent.push_back(tensor.name);
    } else {
      match.missing.push_back(&tensor);
    }
  }

  const StateSpec& spec_;
  const Entries& entries_;
  const FitOptions& options_;
  std::vector<std::string> extras_;  // patterns for the tensors that may be ignored
};

}  // namespace

Match BestMatch(const StateSpec& spec, const Entries& entries, const FitOptions& options) {
  const std::vector<std::string> module_names = NamesOf(spec.tensors, &TensorSpec::name);
  const std::vector<std::string> checkpoint_names = NamesOf(entries, &StoredTensor::name);
  const Pairing pairing(spec, entries, options);
  const auto rank = [](const Match& match) {
    return std::pair(match.mismatches(), match.mismatches() == 0 ? -std::ssize(match.sources) : 0);
  };
  // For a partial checkpoint, keep looking: another spelling may use tensors that this one ignores.
  const auto is_final = [&](const Match& match) {
    return match.mismatches() == 0 && !match.sources.empty() &&
           (!options.partial || match.ignored.empty());
  };
  // Marks a match as ambiguous if the rename rules, which it did not use, give another full match.
  const auto settle = [&](Match match, const Spelling& wanted, const Spelling& offered,
                          bool modernise) {
    if (options.rename.empty() || !offered.renamed.empty()) return match;
    const Match other = pairing.Pair(wanted, Renamed(offered, options.rename), modernise);
    match.is_ambiguous = is_final(other) && other.ignored.size() <= match.ignored.size() &&
                         other.sources != match.sources;
    return match;
  };
  Match best = pairing.Pair({module_names}, {checkpoint_names}, false);
  if (is_final(best)) return settle(std::move(best), {module_names}, {checkpoint_names}, false);

  const std::vector<Spelling> all_wanted = Spellings(module_names, /*any_common_prefix=*/true);
  std::vector<Spelling> all_offered = Spellings(checkpoint_names, /*any_common_prefix=*/false);
  AddRenamed(options.rename, all_offered);
  AddRenamed(spec.aliases, all_offered);
  std::optional<Match> full;
  const auto try_each = [&](const Spelling& wanted, const std::vector<Spelling>& spellings,
                            bool modernise) {
    for (auto offered = spellings.begin(); !full && offered != spellings.end(); ++offered) {
      Match match = pairing.Pair(wanted, *offered, modernise);
      if (is_final(match)) {
        full = settle(std::move(match), wanted, *offered, modernise);
      } else if (rank(match) < rank(best)) {
        best = std::move(match);
      }
    }
  };
  for (const bool modernise : {false, true}) {
    for (const Spelling& wanted : all_wanted) try_each(wanted, all_offered, modernise);
  }
  // Any prefix may be a wrapper's, but not on both sides: "encoder." would match "decoder.". Nor in
  // a partial checkpoint, where a few names under some prefix prove nothing.
  for (const Spelling& wanted : Spellings(module_names, /*any_common_prefix=*/false)) {
    if (full || options.partial) break;
    std::vector<Spelling> unwrapped = Unwrapped(wanted, all_offered);
    AddRenamed(options.rename, unwrapped);
    AddRenamed(spec.aliases, unwrapped);
    for (const bool modernise : {false, true}) try_each(wanted, unwrapped, modernise);
    // With a broad `ignore`, the raw and the averaged weights may both match.
    const auto is_rival = [&](const Spelling& offered) {
      const Match other = pairing.Pair(wanted, offered, /*modernise=*/true);
      return is_final(other) && other.sources != full->sources;
    };
    if (full && std::ranges::any_of(unwrapped, is_rival)) return best;
  }
  return full ? *std::move(full) : best;
}

}  // namespace torchd
