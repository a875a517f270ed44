#include "core/checkpoint/choice.h"

#include <algorithm>
#include <optional>
#include <ranges>
#include <set>
#include <tuple>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "re2/re2.h"

#include "core/base/text.h"
#include "core/checkpoint/name_matching.h"
#include "core/checkpoint/pairing.h"
#include "core/checkpoint/weight_norm.h"
#include "core/format/array_json.h"
#include "core/format/r_layout.h"

namespace torchd {
namespace {

constexpr size_t kMaxCandidates = 32;
constexpr size_t kMaxMetadataItems = 256;
constexpr size_t kMaxMetadataText = size_t{1} << 16U;

struct Candidate {
  std::string key;
  size_t tensors = 0;
};

// Collects the dicts that could be the weights, and returns the number of tensors under `node`.
// Skips wrappers (all tensors are in one member) and optimizer state (the keys are numbers).
size_t FindCandidates(const Outline& node, const std::string& path, bool eligible,
                      std::vector<Candidate>& found) {
  if (node.As<TensorIndex>() != nullptr) return 1;
  const bool is_dict = node.As<Outline::Dict>() != nullptr;
  size_t total = 0;
  size_t largest_container = 0;
  bool numbered = true;
  node.ForEachMember([&](const std::string& key, const Outline& member) {
    const bool is_number = is_dict && std::ranges::all_of(key, absl::ascii_isdigit);
    const size_t count = FindCandidates(member, PathTo(path, key), eligible && !is_number, found);
    total += count;
    numbered &= is_number;
    if (member.As<TensorIndex>() == nullptr) largest_container = std::max(largest_container, count);
  });
  const bool is_optimizer_state = numbered && !path.empty();
  if (eligible && is_dict && !is_optimizer_state && total > largest_container)
    found.push_back({path, total});
  return total;
}

// The keys of the dicts that could be the weights, largest dict first.
std::vector<std::string> CandidateKeys(const Contents& contents) {
  if (!contents.outline) return {""};
  std::vector<Candidate> found;
  FindCandidates(*contents.outline, "", true, found);
  std::ranges::stable_sort(found, std::greater(), &Candidate::tensors);
  found.resize(std::min(found.size(), kMaxCandidates));
  return NamesOf(found, &Candidate::key);
}

std::optional<std::string> TextOf(const StoredTensor& tensor) {
  const auto& [dtype, shape] = tensor.type;
  if (!shape.empty() || ClassOf(dtype) == DTypeClass::kComplex) return std::nullopt;
  const absl::StatusOr<std::string> data = ReadAll(*tensor.data);
  if (!data.ok()) return std::nullopt;
  return ElementsAsJson({tensor.type, *data})[0];
}

// Pass null for `tensors` where scalar tensors are weights, and so must not become metadata.
std::optional<std::string> TextOf(const Outline& node, const std::vector<StoredTensor>* tensors) {
  if (const auto* number = node.As<int64_t>()) return absl::StrCat(*number);
  if (const auto* number = node.As<double>()) return NumberAsJson(*number);
  if (const auto* truth = node.As<bool>()) return *truth ? "true" : "false";
  if (const auto* text = node.As<std::string>()) return *text;
  const auto* leaf = node.As<TensorIndex>();
  return leaf != nullptr && tensors != nullptr ? TextOf((*tensors)[leaf->index]) : std::nullopt;
}

void AddScalars(const Outline& node, const std::vector<StoredTensor>* tensors,
                const std::string& prefix, Contents& flat) {
  if (node.As<Outline::Dict>() == nullptr) return;
  node.ForEachMember([&](const std::string& key, const Outline& member) {
    const std::optional<std::string> text = TextOf(member, tensors);
    if (!text || key == kRKey) return;
    if (flat.metadata.size() < kMaxMetadataItems && text->size() <= kMaxMetadataText &&
        IsUtf8(*text)) {
      flat.metadata.emplace(PathTo(prefix, key), *text);
    } else if (flat.notes.empty()) {
      flat.notes.push_back("some values are only in the file, and not in the metadata, such as " +
                           Quote(key));
    }
  });
}

void AddMetadata(const Outline& node, const std::vector<StoredTensor>* tensors, Contents& flat) {
  AddScalars(node, tensors, "", flat);
  for (const std::string name : {"metadata", "meta", "hyper_parameters"}) {
    if (const Outline* dict = node.Find(name))
      AddScalars(*dict, tensors, name.starts_with("meta") ? "" : name, flat);
  }
}

void Flatten(const Contents& contents, const Outline& node, const std::string& path,
             Contents& flat) {
  if (const auto* leaf = node.As<TensorIndex>())
    flat.tensors.emplace_back(contents.tensors[leaf->index]).name = path;
  node.ForEachMember([&](const std::string& key, const Outline& member) {
    Flatten(contents, member, PathTo(path, key), flat);
  });
}

// Keeps the tensors whose names start with `key` and a dot, without that. False if there are none.
bool KeepUnder(const std::string& key, Contents& flat) {
  const std::string prefix = key + ".";
  std::erase_if(flat.tensors,
                [&](const StoredTensor& tensor) { return !tensor.name.starts_with(prefix); });
  for (StoredTensor& tensor : flat.tensors) tensor.name.erase(0, prefix.size());
  return !flat.tensors.empty();
}

bool Descend(const Contents& contents, const Outline& node, const std::string& path,
             const std::string& key, Contents& flat) {
  bool found = path == key && node.As<TensorIndex>() == nullptr;
  if (found) Flatten(contents, node, "", flat);
  const bool is_whole = found;
  node.ForEachMember([&](const std::string& name, const Outline& member) {
    if (const std::string inner = PathTo(path, name); !found && key.starts_with(inner))
      found = Descend(contents, member, inner, key, flat);
  });
  bool is_prefix = false;
  if (!found && node.As<Outline::Dict>() != nullptr &&
      (path.empty() || key.starts_with(path + "."))) {
    Flatten(contents, node, path, flat);
    found = is_prefix = KeepUnder(key, flat);
  }
  if (found) AddMetadata(node, is_whole || is_prefix ? nullptr : &contents.tensors, flat);
  return found;
}

// The prefixes under which the dict has many of the module's tensors.
std::vector<std::string> CopiesIn(const StateSpec& spec, const Contents& dict) {
  const Spelling bare =
      Spellings(NamesOf(spec.tensors, &TensorSpec::name), /*any_common_prefix=*/false).back();
  return PrefixesBefore(bare.names, NamesOf(dict.tensors, &StoredTensor::name));
}

// Folds the weight norms that the module does not have, if the dict does not fit as it is.
absl::StatusOr<Fit> FitDict(const StateSpec& spec, Contents dict, const FitOptions& options) {
  absl::StatusOr<Fit> fit = PlanFit(spec, dict.tensors, options);
  const auto unless_kept = [&](const std::string& weight, DType dtype) {
    const auto is_length = [&](const TensorSpec& tensor) {
      return tensor.name.ends_with("_g") || tensor.name.ends_with(".original0")
                 ? ("." + ModernName(weight + "_g")).ends_with("." + ModernName(tensor.name))
                 : false;
    };
    return std::ranges::any_of(spec.tensors, is_length) ? std::nullopt : std::optional(dtype);
  };
  if (fit.ok() || !FoldWeightNorms(dict, unless_kept)) return fit;
  absl::StatusOr<Fit> folded = PlanFit(spec, dict.tensors, options);
  if (folded.ok()) folded->notes.emplace_back("folded weight norm into plain weights");
  return folded;
}

// With `is_chosen`, passes over the dict's other copies of the weights, such as an average.
absl::StatusOr<Fit> FitAt(const StateSpec& spec, const Contents& contents, const std::string& key,
                          FitOptions options, bool is_chosen) {
  ABSL_ASSIGN_OR_RETURN(const Contents dict, DictAt(contents, key));
  const std::vector<std::string> copies =
      is_chosen ? CopiesIn(spec, dict) : std::vector<std::string>();
  for (const std::string& prefix : copies) {
    if (!prefix.empty() && std::ranges::count(copies, "") > 0)
      options.ignore.push_back(prefix.substr(0, prefix.find('.')) + ".*");
  }
  absl::StatusOr<Fit> fit = FitDict(spec, dict, options);
  if (!fit.ok()) return key.empty() ? fit : Annotate(fit.status(), "under " + Quote(key));
  // Only a partial checkpoint needs this check: a full one would report the tensor as missing.
  for (const std::string& name : contents.unread_tensors) {
    if (!options.partial || !name.starts_with(PathTo(key, ""))) continue;
    return InvalidArgument(Quote(name), " is not a dense tensor, so it cannot update one");
  }
  fit->key = key;
  if (!key.empty()) fit->notes.insert(fit->notes.begin(), "read the weights under " + Quote(key));
  if (contents.outline) fit->notes.insert(fit->notes.end(), dict.notes.begin(), dict.notes.end());
  return fit;
}

struct Attempt {
  std::string key;
  absl::StatusOr<Fit> fit;
  size_t mismatches = 0;
  std::set<const ByteSource*> reads;  // by data, so that two keys for the same tensors are equal
};

Attempt TryAt(const StateSpec& spec, const Contents& contents, const std::string& key,
              const FitOptions& options, bool is_chosen = false) {
  const Contents dict = DictAt(contents, key).value_or(Contents());
  const Match match = BestMatch(spec, dict.tensors, options);
  Attempt attempt{key, FitAt(spec, contents, key, options, is_chosen), match.mismatches()};
  for (const auto& [name, source] : match.sources) attempt.reads.insert(source->data.get());
  return attempt;
}

// The keys within a dict that does not fit as a whole, which would fit if the user chose them.
std::vector<Attempt> PartsThatFit(const StateSpec& spec, const Contents& contents,
                                  const std::string& key, const FitOptions& options) {
  std::vector<Attempt> parts;
  if (options.partial) return parts;
  for (const std::string& prefix : CopiesIn(spec, DictAt(contents, key).value_or(Contents()))) {
    Attempt part = TryAt(spec, contents,
                         prefix.empty() ? key : PathTo(key, prefix.substr(0, prefix.size() - 1)),
                         options, /*is_chosen=*/true);
    if (part.fit.ok()) parts.push_back(std::move(part));
  }
  return parts;
}

// Refuses to guess between dicts. A dict with most of the right names counts as a rival even if it
// does not fit, because it may be the one that the user meant.
absl::StatusOr<Fit> FitOnlyCandidate(const StateSpec& spec, const Contents& contents,
                                     const std::vector<std::string>& keys,
                                     const FitOptions& options) {
  std::vector<Attempt> attempts;  // the smallest dict first
  std::vector<Attempt> parts;
  for (const std::string& key : std::views::reverse(keys)) {
    if (attempts.emplace_back(TryAt(spec, contents, key, options)).fit.ok()) continue;
    std::ranges::move(PartsThatFit(spec, contents, key, options), std::back_inserter(parts));
  }
  const Attempt best = *std::ranges::min_element(attempts, {}, [](const Attempt& attempt) {
    return std::tuple(!attempt.fit.ok(), -std::ssize(attempt.reads), attempt.mismatches);
  });
  // A key that fits is a better name for some tensors than a key that does not.
  std::ranges::move(parts, std::back_inserter(attempts));
  if (best.fit.ok()) attempts.insert(attempts.begin(), best);
  std::ranges::stable_partition(attempts, [](const Attempt& attempt) { return attempt.fit.ok(); });
  if (!attempts[0].fit.ok()) return best.fit;
  std::vector<std::string> rivals;
  std::set<const ByteSource*> accounted_for;
  for (const Attempt& other : attempts) {
    if (!rivals.empty() &&
        (std::ranges::includes(accounted_for, other.reads) ||
         (!other.fit.ok() && 2 * other.reads.size() <= attempts[0].reads.size())))
      continue;
    rivals.push_back(other.key.empty() ? "." : other.key);  // as --key names the root
    accounted_for.insert(other.reads.begin(), other.reads.end());
  }
  if (rivals.size() == 1 && best.fit.ok()) return best.fit;
  if (rivals.size() == 1) {
    return Reword(best.fit.status(),
                  absl::StrCat(best.fit.status().message(), "\n  --key ", Quote(rivals[0]),
                               ", or checkpoint.key, takes only the tensors that are there"));
  }
  std::ranges::sort(rivals);
  return InvalidArgument("several of its dicts could be the weights: ", QuoteList(rivals),
                         "; pick one with --key, or with checkpoint.key in the model's config");
}

absl::StatusOr<Fit> Choose(const StateSpec& spec, const Contents& contents,
                           const FitOptions& options) {
  if (IsRList(contents.metadata)) {
    return InvalidArgument(
        "it is an R list, which names its tensors by their addresses; torch_save the module or "
        "its state_dict()");
  }
  std::vector<std::string> keys = CandidateKeys(contents);
  const bool is_flat = keys == std::vector<std::string>{""};
  const std::string chosen = options.key == "." ? "" : options.key;
  if (!options.key.empty() &&
      (!is_flat || options.key_is_required || DictAt(contents, chosen).ok()))
    return FitAt(spec, contents, chosen, options, /*is_chosen=*/true);
  if (is_flat) {
    absl::StatusOr<Fit> fit = FitAt(spec, contents, "", options, /*is_chosen=*/false);
    return fit.ok() ? fit : FitOnlyCandidate(spec, contents, keys, options);
  }
  if (contents.tensors.empty() || contents.outline->As<TensorIndex>() != nullptr) {
    return InvalidArgument(
        contents.tensors.empty() ? "it holds no dict of tensors" : "it holds a lone tensor",
        "; save model.state_dict()");
  }
  // The nesting may be the module's own, as in {"head": head.state_dict()}.
  if (std::ranges::count(keys, "") == 0) keys.insert(keys.begin(), "");
  return FitOnlyCandidate(spec, contents, keys, options);
}

// Where a name says that it is of averaged weights: "ema.shadow_params.0" gives "ema". Else empty.
std::string AverageIn(const std::string& name) {
  static const LazyRE2 pattern = {R"((?i)^((?:.*?[._])??(?:ema|shadow))[._])"};
  std::string place;
  RE2::PartialMatch(name, *pattern, &place);
  return place;
}

// Names an average that no key selects, such as a list of tensors or one with mangled names.
std::string NoteOnUnusableAverage(const StateSpec& spec, const Contents& contents,
                                  const absl::StatusOr<Fit>& fit) {
  if (fit.ok() ? !fit->sources.empty() &&
                     !AverageIn(PathTo(fit->key, fit->sources.begin()->second)).empty()
               : absl::StrContains(fit.status().message(), "pick one"))
    return "";
  for (const TensorSpec& tensor : spec.tensors) {
    if (!AverageIn(tensor.name).empty()) return "";
  }
  for (const StoredTensor& tensor : contents.tensors) {
    if (const std::string place = AverageIn(tensor.name);
        !place.empty() && !tensor.type.shape.empty()) {
      return absl::StrCat("it has averaged weights under ", Quote(place),
                          " that lack the module's names; to serve those, copy them into the model "
                          "and save its state_dict()");
    }
  }
  return "";
}

}  // namespace

absl::StatusOr<Fit> FitCheckpoint(const StateSpec& spec, const Contents& contents,
                                  const FitOptions& options) {
  absl::StatusOr<Fit> fit = Choose(spec, contents, options);
  if (!fit.ok() && !contents.fragment.empty() && absl::IsInvalidArgument(fit.status()))
    return Reword(fit.status(),
                  absl::StrCat(contents.fragment, "; as it is, ", fit.status().message()));
  std::vector<std::string> notes = contents.notes;
  if (options.key.empty() && options.ignore.empty() && options.rename.empty()) {
    if (std::string note = NoteOnUnusableAverage(spec, contents, fit); !note.empty())
      notes.push_back(std::move(note));
  }
  if (notes.empty()) return fit;
  if (!fit.ok()) {
    return Reword(fit.status(),
                  absl::StrCat(fit.status().message(), "\n  ", absl::StrJoin(notes, "\n  ")));
  }
  fit->notes.insert(fit->notes.end(), notes.begin(), notes.end());
  return fit;
}

absl::StatusOr<Contents> DictAt(const Contents& contents, const std::string& key) {
  if (!contents.outline) {
    if (Contents flat = contents; key.empty() || KeepUnder(key, flat)) return flat;
  }
  Contents flat{.metadata = contents.metadata};
  if (contents.outline && Descend(contents, *contents.outline, "", key, flat)) {
    // transformers refuses a file that has metadata without this.
    if (contents.metadata.empty() && !flat.metadata.empty()) flat.metadata.emplace("format", "pt");
    return flat;
  }
  std::vector<std::string> keys = CandidateKeys(contents);
  std::erase(keys, "");
  return InvalidArgument("it has no dict under ", Quote(key), DidYouMean(key, keys),
                         "; its nested dicts of tensors are: ", QuoteList(keys));
}

absl::StatusOr<Contents> DictFor(const StateSpec& spec, const Contents& contents, const Fit& fit) {
  ABSL_ASSIGN_OR_RETURN(Contents dict, DictAt(contents, fit.key));
  FoldWeightNorms(dict, [&](const std::string& weight, DType /*given*/) -> std::optional<DType> {
    for (const TensorSpec& tensor : spec.tensors) {
      if (const auto source = fit.sources.find(tensor.name);
          source != fit.sources.end() && source->second == weight)
        return tensor.type.dtype;
    }
    return std::nullopt;
  });
  return dict;
}

}  // namespace torchd
