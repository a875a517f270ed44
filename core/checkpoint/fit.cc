#include "core/checkpoint/fit.h"

#include <algorithm>
#include <span>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/checkpoint/name_matching.h"
#include "core/checkpoint/pairing.h"
#include "core/format/model_layout.h"

namespace torchd {
namespace {

constexpr size_t kMaxListed = 12;

bool IsCommonFloat(DType dtype) {
  return dtype == DType::kF16 || dtype == DType::kBF16 || dtype == DType::kF32 ||
         dtype == DType::kF64;
}

bool HasGrown(const Shape& given, const Shape& own) {
  return !own.empty() && given.size() == own.size() && given[0] > own[0] &&
         std::ranges::equal(std::span(given).subspan(1), std::span(own).subspan(1));
}

// Describes the adjustments needed to use `given` as `wanted`, or says why it cannot be used.
absl::StatusOr<std::vector<std::string>> Reconcile(const StateSpec& spec, const TensorSpec& wanted,
                                                   const StoredTensor& given,
                                                   const FitOptions& options) {
  const auto refuse = [&](std::string_view hint) {
    return InvalidArgument(Quote(given.name), " is ", Describe(given.type), "; expected ",
                           Describe(wanted.type), hint);
  };
  const auto& [from, shape] = given.type;
  const DType to = wanted.type.dtype;
  if (from != to && !(IsCommonFloat(from) && IsCommonFloat(to))) return refuse("");
  std::vector<std::string> changes;
  if (shape != wanted.type.shape) {
    if (!HasGrown(shape, wanted.type.shape)) return refuse("");
    const auto listed = [&](const std::string& name) {
      return MatchesAny(options.resizable, name);
    };
    if (!listed(wanted.name) && std::ranges::none_of(wanted.same_as, listed))
      return refuse(spec.has_fixed_sizes ? "" : " (checkpoint.resizable lets a table grow)");
    if (spec.has_fixed_sizes) return refuse(" (a model.pt2 has its sizes built into its code)");
    changes.push_back(absl::StrCat("grew from ", wanted.type.shape[0], " to ", shape[0], " rows"));
  }
  if (from == to) return changes;
  const bool widens = BitWidth(from) < BitWidth(to);
  if (!widens && !options.allow_narrowing)
    return refuse(" (--allow-narrowing, or checkpoint.allow_narrowing, rounds it)");
  changes.push_back(
      absl::StrCat(widens ? "widened" : "narrowed", " from ", Name(from), " to ", Name(to)));
  return changes;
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
  const std::vector<std::string> missing_names = NamesOf(match.missing, &TensorSpec::name);
  for (const std::string& name :
       std::span(match.unknown).first(std::min(match.unknown.size(), share))) {
    problems.push_back(
        absl::StrCat(Quote(name), " is not in the module", DidYouMeanTensor(name, missing_names)));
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
  } else if (total == match.unknown.size()) {
    problems.emplace_back("--ignore, or checkpoint.optional, passes over extra tensors");
  } else if (total == match.missing.size() && !match.sources.empty() &&
             std::ranges::any_of(match.missing, &TensorSpec::is_parameter)) {
    problems.emplace_back("a push with --partial updates only the tensors that it has");
  }
  return InvalidArgument("the checkpoint does not fit the module:\n  ",
                         absl::StrJoin(problems, "\n  "));
}

}  // namespace

absl::StatusOr<Fit> PlanFit(const StateSpec& spec, const std::vector<StoredTensor>& entries,
                            const FitOptions& options) {
  if (!spec.fixed_reason.empty()) {
    return FailedPrecondition("the module's weights cannot be replaced: ", spec.fixed_reason,
                              "; replace the module file instead");
  }
  const Match match = BestMatch(spec, entries, options);
  // Refuse LoRA tensors even if they are ignored: the base weights alone would answer wrongly.
  for (const std::vector<std::string>& extra : {match.unknown, match.ignored}) {
    const auto lora = std::ranges::find_if(extra, [](const std::string& name) {
      return MatchesAny(std::vector<std::string>{"*.lora_A.*", "*.lora_B.*", "*.lora_embedding_A*"},
                        name);
    });
    if (lora != extra.end()) return AdapterRefusal(Quote(*lora));
  }

  if (match.is_ambiguous) {
    return InvalidArgument(
        "the checkpoint fits the module both with and without checkpoint.rename, in different "
        "ways; remove the rules that turn one of the module's names into another");
  }

  Fit fit{.notes = match.notes};
  std::vector<std::string> wrong_types;
  std::map<std::string, std::vector<std::string>> changes;
  for (const TensorSpec& tensor : spec.tensors) {
    const auto found = match.sources.find(tensor.name);
    if (found == match.sources.end()) continue;
    const StoredTensor& given = *found->second;
    fit.sources.emplace(tensor.name, given.name);
    const absl::StatusOr<std::vector<std::string>> taken = Reconcile(spec, tensor, given, options);
    if (!taken.ok()) wrong_types.emplace_back(taken.status().message());
    for (const std::string& change : taken.value_or(std::vector<std::string>()))
      changes[change].push_back(given.name);
  }
  if (match.mismatches() > 0 || !wrong_types.empty())
    return Refusal(spec, match, std::move(wrong_types));
  if (fit.sources.empty())
    return InvalidArgument("the checkpoint holds none of the module's tensors");

  const auto note = [&](std::string_view what, const std::vector<std::string>& names) {
    if (!names.empty()) fit.notes.push_back(absl::StrCat(what, ": ", QuoteList(names)));
  };
  for (const auto& [what, names] : changes) note(what, names);
  note("filled from a tied tensor", match.tied);
  note("kept the module's own", match.kept);
  note("went without", match.absent);
  note("ignored", match.ignored);
  return fit;
}

}  // namespace torchd
