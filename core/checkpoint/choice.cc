#include "core/checkpoint/choice.h"

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

#include "core/checkpoint/pairing.h"
#include "core/format/array_json.h"
#include "core/format/r_layout.h"
#include "core/format/text.h"

namespace torchd {
namespace {

constexpr size_t kMaxCandidates = 32;
constexpr size_t kMaxMetadataItems = 256;
constexpr size_t kMaxMetadataText = size_t{1} << 16U;

struct Candidate {
  std::string key;
  size_t tensors = 0;
};

// Adds the dicts that could be the weights, and returns the count of tensors under `node`. One
// whose tensors all lie in one member is only a wrapper. An optimizer keeps its own under numbers.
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

// The largest first.
std::vector<std::string> CandidateKeys(const Contents& contents) {
  if (!contents.outline) return {""};
  std::vector<Candidate> found;
  FindCandidates(*contents.outline, "", true, found);
  std::ranges::stable_sort(found, std::greater(), &Candidate::tensors);
  found.resize(std::min(found.size(), kMaxCandidates));
  std::vector<std::string> keys;
  keys.reserve(found.size());
  for (const Candidate& candidate : found) keys.push_back(candidate.key);
  return keys;
}

std::string ListKeys(std::vector<std::string> keys) {
  std::ranges::replace(keys, "", ".");
  return QuoteList(keys);
}

void AddScalars(const Outline& node, bool descend, Metadata& metadata) {
  if (node.As<Outline::Dict>() == nullptr) return;
  node.ForEachMember([&](const std::string& key, const Outline& member) {
    if (metadata.size() >= kMaxMetadataItems || key == "__r__") return;
    if (descend && key == "metadata") AddScalars(member, false, metadata);
    if (const auto* number = member.As<int64_t>()) metadata.emplace(key, absl::StrCat(*number));
    if (const auto* number = member.As<double>()) metadata.emplace(key, NumberAsJson(*number));
    if (const auto* truth = member.As<bool>()) metadata.emplace(key, *truth ? "true" : "false");
    if (const auto* text = member.As<std::string>();
        text != nullptr && text->size() <= kMaxMetadataText && IsUtf8(*text))
      metadata.emplace(key, *text);
  });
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
  if (found) AddScalars(node, true, flat.metadata);
  return found;
}

// What a fit reads, so that two ways to the same tensors count as one.
using Reading = std::map<std::string, const ByteSource*>;

absl::StatusOr<Fit> FitAt(const StateSpec& spec, const Contents& contents, const std::string& key,
                          const FitOptions& options, Reading& reading) {
  ABSL_ASSIGN_OR_RETURN(const Contents dict, DictAt(contents, key));
  absl::StatusOr<Fit> fit = PlanFit(spec, dict.tensors, options);
  if (!fit.ok()) return key.empty() ? fit : Annotate(fit.status(), "under " + Quote(key));
  fit->key = key;
  if (!key.empty()) fit->notes.insert(fit->notes.begin(), "read the weights under " + Quote(key));
  std::map<std::string_view, const ByteSource*> data;
  for (const StoredTensor& tensor : dict.tensors) data[tensor.name] = tensor.data.get();
  for (const auto& [name, source] : fit->sources) reading[name] = data[source];
  return fit;
}

absl::StatusOr<Fit> FitOnlyCandidate(const StateSpec& spec, const Contents& contents,
                                     const std::vector<std::string>& keys,
                                     const FitOptions& options) {
  std::map<Reading, Fit> fits;  // the smallest dict comes last, and stays
  for (const std::string& key : keys) {
    Reading reading;
    absl::StatusOr<Fit> fit = FitAt(spec, contents, key, options, reading);
    if (fit.ok()) fits[reading] = *std::move(fit);
    if (!fit.ok() && (keys.size() == 1 || absl::IsFailedPrecondition(fit.status()))) return fit;
  }
  if (fits.size() == 1) return fits.begin()->second;
  if (fits.size() > 1) {
    std::vector<std::string> fitting;
    fitting.reserve(fits.size());
    for (const auto& [reading, fit] : fits) fitting.push_back(fit.key);
    std::ranges::sort(fitting);
    return absl::InvalidArgumentError(
        absl::StrCat("several of its dicts could be the weights: ", ListKeys(fitting),
                     "; pick one with --key, or with checkpoint.key in the model's config"));
  }
  const std::string nearest = std::ranges::min(keys, {}, [&](const std::string& key) {
    const Contents dict = DictAt(contents, key).value_or(Contents());
    const Match match = BestMatch(spec, dict.tensors, options);
    return std::pair(match.sources.empty(), match.mismatches());
  });
  Reading unused;
  return FitAt(spec, contents, nearest, options, unused);
}

absl::StatusOr<Fit> Choose(const StateSpec& spec, const Contents& contents,
                           const FitOptions& options) {
  if (IsRList(contents.metadata)) {
    return absl::InvalidArgumentError(
        "it is an R list, which names its tensors by their addresses; torch_save the module or "
        "its state_dict()");
  }
  const std::vector<std::string> keys = CandidateKeys(contents);
  if (keys.empty()) {
    return absl::InvalidArgumentError(absl::StrCat(
        contents.tensors.size() == 1 ? "it holds a lone tensor" : "it holds no dict of tensors",
        "; save model.state_dict()"));
  }
  const bool nests = keys.size() > 1 || !keys[0].empty();
  if (options.key.empty() || (!nests && !options.key_is_required))
    return FitOnlyCandidate(spec, contents, keys, options);
  Reading unused;
  return FitAt(spec, contents, options.key == "." ? "" : options.key, options, unused);
}

}  // namespace

absl::StatusOr<Fit> FitCheckpoint(const StateSpec& spec, const Contents& contents,
                                  const FitOptions& options) {
  absl::StatusOr<Fit> fit = Choose(spec, contents, options);
  if (contents.notes.empty()) return fit;
  if (!fit.ok()) {
    return absl::Status(fit.status().code(), absl::StrCat(fit.status().message(), "\n  ",
                                                          absl::StrJoin(contents.notes, "\n  ")));
  }
  fit->notes.insert(fit->notes.end(), contents.notes.begin(), contents.notes.end());
  return fit;
}

absl::StatusOr<Contents> DictAt(const Contents& contents, const std::string& key) {
  if (!contents.outline && key.empty()) return contents;
  Contents flat{.metadata = contents.metadata};
  if (contents.outline && Descend(contents, *contents.outline, "", key, flat)) return flat;
  std::vector<std::string> keys = CandidateKeys(contents);
  std::erase(keys, "");
  return absl::InvalidArgumentError(
      absl::StrCat("it has no dict under ", Quote(key), DidYouMean(key, keys),
                   "; its nested dicts of tensors are: ", QuoteList(keys)));
}

}  // namespace torchd
