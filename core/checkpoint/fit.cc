#include "core/checkpoint/fit.h"

#include <algorithm>
#include <span>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

#include "core/checkpoint/name_matching.h"
#include "core/format/text.h"

namespace torchd {
namespace {

constexpr size_t kMaxListed = 12;

using Entries = std::vector<SafetensorsEntry>;

// The outcome of pairing names under one spelling of each side.
struct Match {
  absl::flat_hash_map<std::string_view, const SafetensorsEntry*> sources;  // by the module's name
  std::vector<const TensorSpec*> missing;
  std::vector<std::string> unknown, tied, kept, absent, ignored, notes;
  bool may_be_in_code = false;  // true of an unknown tensor

  size_t mismatches() const { return missing.size() + unknown.size(); }
};

// These carry nothing learned, and savers disagree on whether to write them.
bool IsOptional(std::string_view name, const FitOptions& options) {
  const std::string_view last = name.substr(name.rfind('.') + 1);
  return last == "position_ids" || last == "token_type_ids" || last == "num_batches_tracked" ||
         MatchesAny(options.optional, name);
}

Match Pair(const StateSpec& spec, const Spelling& wanted, const Entries& entries,
           const Spelling& offered, bool modernise, const FitOptions& options) {
  const auto key = [&](const std::string& name) { return modernise ? ModernName(name) : name; };
  absl::flat_hash_map<std::string, std::string_view> module_names;
  for (size_t i = 0; i < spec.tensors.size(); ++i) {
    module_names.emplace(key(wanted.names[i]), spec.tensors[i].name);
  }
  Match match;
  for (size_t i = 0; i < entries.size(); ++i) {
    const auto found = module_names.find(key(offered.names[i]));
    if (found != module_names.end() && match.sources.emplace(found->second, &entries[i]).second)
      continue;
    // Ignoring a tensor that is in the code would serve its old values with the new weights.
    const bool in_code = spec.may_inline && IsInlinable(entries[i].type.shape) &&
                         !IsOptional(entries[i].name, {}) &&
                         std::ranges::count(options.optional, entries[i].name) == 0;
    match.may_be_in_code |= in_code;
    const bool optional = !in_code && (IsOptional(entries[i].name, options) ||
                                       IsOptional(offered.names[i], options) ||
                                       MatchesAny(spec.unused, offered.names[i]));
    (optional ? match.ignored : match.unknown).push_back(entries[i].name);
  }
  const auto has_source = [&](const std::string& name) { return match.sources.contains(name); };
  for (const TensorSpec& tensor : spec.tensors) {
    if (has_source(tensor.name)) continue;
    if (std::ranges::any_of(tensor.filled_by, has_source)) {
      match.tied.push_back(tensor.name);
    } else if (!tensor.is_parameter && IsOptional(tensor.name, options)) {
      match.kept.push_back(tensor.name);
    } else if (tensor.optional) {
      match.absent.push_back(tensor.name);
    } else {
      match.missing.push_back(&tensor);
    }
  }
  if (!offered.dropped.empty()) {
    match.notes.push_back(
        absl::StrCat("read the checkpoint's names without ", QuoteList(offered.dropped)));
  }
  if (!wanted.dropped.empty()) {
    match.notes.push_back(
        absl::StrCat("read the module's names without ", QuoteList(wanted.dropped)));
  }
  if (modernise) match.notes.emplace_back("matched old LayerNorm or weight-norm names to today's");
  return match;
}

// The first full match, trying exact names first; or else the nearest miss.
Match BestMatch(const StateSpec& spec, const Entries& entries, const FitOptions& options) {
  std::vector<std::string> module_names;
  std::vector<std::string> checkpoint_names;
  module_names.reserve(spec.tensors.size());
  checkpoint_names.reserve(entries.size());
  for (const TensorSpec& tensor : spec.tensors) module_names.push_back(tensor.name);
  for (const SafetensorsEntry& entry : entries) checkpoint_names.push_back(entry.name);
  Match best = Pair(spec, {module_names}, entries, {checkpoint_names}, false, options);
  if (best.mismatches() == 0) return best;

  const std::vector<Spelling> all_wanted = Spellings(module_names, /*any_common_prefix=*/true);
  const std::vector<Spelling> all_offered =
      Spellings(checkpoint_names, /*any_common_prefix=*/false);
  for (const bool modernise : {false, true}) {
    for (const Spelling& wanted : all_wanted) {
      for (const Spelling& offered : all_offered) {
        Match match = Pair(spec, wanted, entries, offered, modernise, options);
        if (match.mismatches() == 0) return match;
        if (match.mismatches() < best.mismatches()) best = std::move(match);
      }
    }
  }
  return best;
}

bool Widens(DType from, DType to) {
  const bool half = from == DType::kF16 || from == DType::kBF16;
  return (half && to == DType::kF32) || ((half || from == DType::kF32) && to == DType::kF64);
}

absl::Status Refusal(const StateSpec& spec, const Match& match, std::vector<std::string> problems) {
  const size_t total = problems.size() + match.mismatches();
  // Each kind of mismatch gets its share of the list.
  const size_t share = total <= kMaxListed ? kMaxListed : kMaxListed / 3;
  problems.resize(std::min(problems.size(), share));
  for (const TensorSpec* tensor :
       std::span(match.missing).first(std::min(match.missing.size(), share))) {
    problems.push_back(
        absl::StrCat(Quote(tensor->name), " is missing; expected ", Describe(tensor->type)));
  }
  std::vector<std::string> missing_names;
  missing_names.reserve(match.missing.size());
  for (const TensorSpec* tensor : match.missing) missing_names.push_back(tensor->name);
  for (const std::string& name :
       std::span(match.unknown).first(std::min(match.unknown.size(), share))) {
    problems.push_back(
        absl::StrCat(Quote(name), " is not in the module", DidYouMean(name, missing_names)));
  }
  if (total > problems.size())
    problems.push_back(absl::StrCat("and ", total - problems.size(), " more"));
  if (!match.missing.empty() && std::ranges::none_of(match.missing, &TensorSpec::is_parameter)) {
    problems.emplace_back(
        "list a buffer that is not meant to be saved under checkpoint.optional in the model's "
        "config");
  }
  if (match.may_be_in_code) {
    problems.emplace_back(
        "tensors of up to 8 elements are built into a package's code, unless it is compiled with "
        "inductor_configs={\"always_keep_tensor_constants\": True}; only if the code does not use "
        "one, list its exact name under checkpoint.optional");
  } else if (spec.is_compiled && !match.unknown.empty() && total == match.mismatches()) {
    problems.emplace_back(
        "a package lacks the tensors that it does not use (list them under checkpoint.optional), "
        "and all but one name of a tied one (checkpoint.tied)");
  }
  return absl::InvalidArgumentError(
      absl::StrCat("the checkpoint does not fit the module:\n  ", absl::StrJoin(problems, "\n  ")));
}

}  // namespace

absl::StatusOr<Fit> PlanFit(const StateSpec& spec, const Entries& entries,
                            const FitOptions& options) {
  if (!spec.fixed_reason.empty()) {
    return absl::FailedPreconditionError(
        absl::StrCat("the module's weights cannot be replaced: ", spec.fixed_reason,
                     "; replace the module file instead"));
  }
  const Match match = BestMatch(spec, entries, options);

  Fit fit{.notes = match.notes};
  std::vector<std::string> wrong_types;
  std::map<std::string, std::vector<std::string>> widened;
  for (const TensorSpec& tensor : spec.tensors) {
    const auto found = match.sources.find(tensor.name);
    if (found == match.sources.end()) continue;
    const auto& [name, type, offset, size] = *found->second;
    fit.sources.emplace(tensor.name, name);
    if (type == tensor.type) continue;
    if (type.shape == tensor.type.shape && Widens(type.dtype, tensor.type.dtype)) {
      widened[absl::StrCat("widened from ", Name(type.dtype), " to ", Name(tensor.type.dtype))]
          .push_back(name);
    } else {
      wrong_types.push_back(
          absl::StrCat(Quote(name), " is ", Describe(type), "; expected ", Describe(tensor.type)));
    }
  }
  if (match.mismatches() > 0 || !wrong_types.empty())
    return Refusal(spec, match, std::move(wrong_types));
  if (fit.sources.empty()) {
    return absl::InvalidArgumentError("the checkpoint holds none of the module's tensors");
  }

  const auto note = [&](std::string_view what, const std::vector<std::string>& names) {
    if (!names.empty()) fit.notes.push_back(absl::StrCat(what, ": ", QuoteList(names)));
  };
  for (const auto& [what, names] : widened) note(what, names);
  note("filled from a tied tensor", match.tied);
  note("kept the module's own", match.kept);
  note("went without", match.absent);
  note("ignored", match.ignored);
  return fit;
}

}  // namespace torchd
