#include "core/checkpoint/choice.h"

#include <algorithm>
#include <optional>
#include <ranges>
#include <set>
#include <tuple>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

#include "core/base/text.h"
#include "core/checkpoint/pairing.h"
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

bool Descend(const Contents& contents, const Outline& node, const std::string& path,
             const std::string& key, Contents& flat) {
  bool found = path == key && node.As<TensorIndex>() == nullptr;
  if (found) Flatten(contents, node, "", flat);
  node.ForEachMember([&](const std::string& name, const Outline& member) {
    if (const std::string inner = PathTo(path, name); !found && key.starts_with(inner))
      found = Descend(contents, member, inner, key, flat);
  });
  if (found) AddMetadata(node, path == key ? nullptr : &contents.tensors, flat);
  return found;
}

absl::StatusOr<Fit> FitAt(const StateSpec& spec, const Contents& contents, const std::string& key,
                          const FitOptions& options) {
  ABSL_ASSIGN_OR_RETURN(const Contents dict, DictAt(contents, key));
  absl::StatusOr<Fit> fit = PlanFit(spec, dict.tensors, options);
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
              const FitOptions& options) {
  const Contents dict = DictAt(contents, key).value_or(Contents());
  const Match match = BestMatch(spec, dict.tensors, options);
  Attempt attempt{key, FitAt(spec, contents, key, options), match.mismatches()};
  for (const auto& [name, source] : match.sources) attempt.reads.insert(source->data.get());
  return attempt;
}

// Refuses to guess between dicts. A dict with most of the right names counts as a rival even if it
// does not fit, because it may be the one that the user meant.
absl::StatusOr<Fit> FitOnlyCandidate(const StateSpec& spec, const Contents& contents,
                                     const std::vector<std::string>& keys,
                                     const FitOptions& options) {
  std::vector<Attempt> attempts;  // the smallest dict first
  for (const std::string& key : std::views::reverse(keys))
    attempts.push_back(TryAt(spec, contents, key, options));
  const Attempt& best = *std::ranges::min_element(attempts, {}, [](const Attempt& attempt) {
    return std::tuple(!attempt.fit.ok(), -std::ssize(attempt.reads), attempt.mismatches);
  });
  if (!best.fit.ok()) return best.fit;
  std::vector<std::string> rivals = {best.key};
  std::set<const ByteSource*> accounted_for = best.reads;
  for (const Attempt& other : attempts) {
    if (std::ranges::includes(accounted_for, other.reads) ||
        (!other.fit.ok() && 2 * other.reads.size() <= best.reads.size()))
      continue;
    rivals.push_back(other.key);
    accounted_for.insert(other.reads.begin(), other.reads.end());
  }
  if (rivals.size() == 1) return best.fit;
  std::ranges::sort(rivals);
  std::ranges::replace(rivals, "", ".");  // as --key names the root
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
  if (!options.key.empty() && (!is_flat || options.key_is_required))
    return FitAt(spec, contents, options.key == "." ? "" : options.key, options);
  if (is_flat) return FitAt(spec, contents, "", options);
  if (contents.tensors.empty() || contents.outline->As<TensorIndex>() != nullptr) {
    return InvalidArgument(
        contents.tensors.empty() ? "it holds no dict of tensors" : "it holds a lone tensor",
        "; save model.state_dict()");
  }
  // The nesting may be the module's own, as in {"head": head.state_dict()}.
  if (std::ranges::count(keys, "") == 0) keys.insert(keys.begin(), "");
  return FitOnlyCandidate(spec, contents, keys, options);
}

}  // namespace

absl::StatusOr<Fit> FitCheckpoint(const StateSpec& spec, const Contents& contents,
                                  const FitOptions& options) {
  absl::StatusOr<Fit> fit = Choose(spec, contents, options);
  if (contents.notes.empty()) return fit;
  if (!fit.ok()) {
    return Reword(fit.status(), absl::StrCat(fit.status().message(), "\n  ",
                                             absl::StrJoin(contents.notes, "\n  ")));
  }
  fit->notes.insert(fit->notes.end(), contents.notes.begin(), contents.notes.end());
  return fit;
}

absl::StatusOr<Contents> DictAt(const Contents& contents, const std::string& key) {
  if (!contents.outline && key.empty()) return contents;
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

}  // namespace torchd
