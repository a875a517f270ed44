#include "core/loading/narrowing.h"

#include <algorithm>
#include <ctime>
#include <iterator>
#include <map>
#include <numeric>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"

#include "core/kernels/layer_log.h"
#include "core/loading/gates.h"
#include "core/loading/real_inputs.h"
#include "core/loading/terms.h"

namespace torchd {
namespace {

// Layers are ranked on this many rows, in at most this many groups of neighbours.
constexpr int64_t kRowsForRanking = 4;
constexpr size_t kMostGroups = 128;
// This share of the loss that the config allows is kept for inputs that are worse than those at
// hand. With 64 images at hand, the worst of some hundreds more has nearly twice their worst loss.
constexpr double kReserve = 0.5;
// A layer's loss in BF16 is about this share of its loss in int8.
constexpr double kLossInBf16 = 1.0 / 16;
// `auto` takes a lower precision only if it needs less than this share of the time.
constexpr double kWorthwhile = 0.9;

absl::Duration ThreadTime() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return absl::DurationFromTimespec(now);
}

Precision OnThisCpu(Precision asked) {
  if (asked != Precision::kInt8) return asked;
  if (!CpuSupports(asked)) return Precision::kInt7;
  return CpuSupports(Precision::kBf16) ? asked : Precision::kInt8WithoutBf16;
}

std::optional<Precision> PrecisionOf(const PrecisionChoice& choice) {
  const std::optional<Precision> named = PrecisionFromName(choice.name);
  return named == Precision::kInt8 && !choice.had_bf16 ? Precision::kInt8WithoutBf16 : named;
}

// The probe with only the first few rows of each input, which the module may not take.
Probe Shortened(Probe probe) {
  for (NamedPlainValue& input : probe.inputs) {
    auto* const array = std::get_if<Array>(&input.value);
    if (array == nullptr || array->type.shape.size() < 2 || array->type.shape[0] <= kRowsForRanking)
      continue;
    array->data.resize(array->data.size() / array->type.shape[0] * kRowsForRanking);
    array->type.shape[0] = kRowsForRanking;
  }
  return probe;
}

// Every layer that would gain has `precision`, but for those named in `wide`. Those are in F32 if
// this CPU lacks their precision, which is only more accurate.
std::vector<Precision> ByLayer(const Blueprint& blueprint, Precision precision,
                               const std::map<std::string, std::string>& wide = {}) {
  std::vector<Precision> by_layer(blueprint.layer_count(), Precision::kFp32);
  for (size_t i = 0; i < by_layer.size(); ++i) {
    if (!blueprint.GainsFromLowPrecision(i)) continue;
    const auto named = wide.find(blueprint.NameOf(i));
    const Precision own = named == wide.end()
                              ? precision
                              : PrecisionFromName(named->second).value_or(Precision::kFp32);
    if (CpuSupports(own)) by_layer[i] = own;
  }
  return by_layer;
}

size_t NarrowLayersIn(std::span<const Precision> by_layer) {
  return by_layer.size() - std::ranges::count(by_layer, Precision::kFp32);
}

// The number of classes in each output that has labels.
std::vector<int64_t> ClassCountsOf(const Version& version) {
  std::vector<int64_t> counts;
  for (const Task& task : version.interface.processing()->tasks) {
    if (!task.labels.empty()) counts.push_back(std::ssize(task.labels));
  }
  for (const DeclaredValue& output : version.config->declared.outputs) {
    if (output.labels.empty()) continue;
    // A label file may name only the first classes.
    const bool is_stated = !output.shape.empty() && output.shape.back() > 0;
    counts.push_back(is_stated ? output.shape.back() : std::ssize(output.labels));
  }
  return counts;
}

}  // namespace

Narrowing::Narrowing(Version& version, const Blueprint& blueprint, WeightReader& weights,
                     Prober& prober)
    : version_(version), blueprint_(blueprint), weights_(weights), prober_(prober) {
  for (size_t i = 0; i < blueprint.layer_count(); ++i) {
    if (blueprint.GainsFromLowPrecision(i)) candidates_.push_back(i);
  }
}

void Narrowing::Use(std::shared_ptr<const PreparedModule> form) {
  version_.terms = MovedTerms(std::move(version_.terms), *version_.prepared, *form);
  version_.prepared = std::move(form);
}

absl::Status Narrowing::UseNewForm(std::span<const Precision> by_layer) {
  ABSL_ASSIGN_OR_RETURN(auto form, FillWithinBudget(blueprint_, weights_, version_, by_layer));
  Use(std::move(form));
  return absl::OkStatus();
}

absl::Status Narrowing::AddTerms(std::span<const LowRankUpdate> updates) {
  std::vector<LowRankUpdate> beside;
  std::ranges::copy_if(updates, std::back_inserter(beside), FitsBeside(*version_.prepared));
  ABSL_ASSIGN_OR_RETURN(version_.terms, ReadTerms(beside, version_));
  return absl::OkStatus();
}

// Nothing is known of a layer that no real input reaches, such as another method's.
absl::Status Narrowing::SetAsideUnusedLayers(Precision precision) {
  ABSL_RETURN_IF_ERROR(UseNewForm(ByLayer(blueprint_, precision)));
  const LayerLog log;
  ABSL_RETURN_IF_ERROR(AnswersTo(real_.probes, version_, prober_).status());
  for (const auto& layer : version_.prepared->weights().layers) work_.push_back(log.WorkOf(*layer));
  std::erase_if(candidates_, [&](size_t layer) { return work_[layer] == 0; });
  return candidates_.empty() ? Unimplemented("the real inputs reach no layer that would gain")
                             : absl::OkStatus();
}

absl::StatusOr<Narrowing::Form> Narrowing::Judge(std::vector<Precision> by_layer) {
  for (size_t layer = 0; layer < by_layer.size(); ++layer) {
    if (work_[layer] == 0) by_layer[layer] = Precision::kFp32;
  }
  ABSL_RETURN_IF_ERROR(UseNewForm(by_layer));
  ABSL_ASSIGN_OR_RETURN(const std::vector<Values> answers,
                        AnswersTo(real_.probes, version_, prober_));
  Form form{std::move(by_layer), version_.prepared,
            AccuracyOf(real_.outputs, answers, ClassCountsOf(version_))};
  for (size_t i = 0; i < answers.size(); ++i)
    form.losses.push_back(1 - AccuracyOf({&real_.outputs[i], 1}, {&answers[i], 1}).cosine);
  if (judges_gates_ && Passes(form))
    form.gates = CheckGates(version_, version_.config->gates, prober_);
  return form;
}

bool Narrowing::Passes(const Form& form) const {
  AccuracyConfig bound = version_.config->accuracy;
  bound.min_cosine += kReserve * (1 - bound.min_cosine);
  if (!bound.min_top_classes && !ClassCountsOf(version_).empty())
    bound.min_top_classes = kDefaultClassesKept;
  return form.gates.ok() && form.accuracy.Meets(bound);
}

// The steps from `narrow` to F32, the most worthwhile first. A layer's loss is how much it alone
// changes the answers to the inputs that `narrow` is worst on.
absl::StatusOr<std::vector<Narrowing::Step>> Narrowing::StepsToFp32(const Form& narrow) {
  Expectations few;
  std::vector<size_t> worst_first(real_.probes.size());
  std::iota(worst_first.begin(), worst_first.end(), 0);
  std::ranges::stable_sort(worst_first, std::greater(), [&](size_t i) { return narrow.losses[i]; });
  for (const size_t i : worst_first) {
    few.Add(version_, Shortened(real_.probes[i]), prober_);
    if (AccuracyOf(few.outputs, few.outputs).rows >= kRowsForRanking) break;
  }
  if (few.empty()) few.Add(version_, real_.probes[worst_first[0]], prober_);
  std::vector<Step> steps;
  const size_t group_size = (candidates_.size() + kMostGroups - 1) / kMostGroups;
  for (size_t first = 0; first < candidates_.size(); first += group_size) {
    const auto group =
        std::span(candidates_).subspan(first, std::min(group_size, candidates_.size() - first));
    std::vector<Precision> by_layer(blueprint_.layer_count(), Precision::kFp32);
    double work = 0;
    for (const size_t layer : group) {
      by_layer[layer] = narrow.by_layer[layer];
      work += static_cast<double>(work_[layer]);
    }
    ABSL_RETURN_IF_ERROR(UseNewForm(by_layer));
    ABSL_ASSIGN_OR_RETURN(const std::vector<Values> answers,
                          AnswersTo(few.probes, version_, prober_));
    const double worth = std::max(AccuracyOf(few.outputs, answers).mean_loss, 0.0) / work;
    for (const size_t layer : group) {
      const bool passes_bf16 = narrow.by_layer[layer] == Precision::kInt8;
      // Going from BF16 to F32 costs about twice as much time as going from int8 to BF16.
      if (passes_bf16) steps.push_back({layer, Precision::kBf16, worth});
      steps.push_back({layer, Precision::kFp32, passes_bf16 ? worth * kLossInBf16 / 2 : worth});
    }
  }
  std::ranges::stable_sort(steps, std::greater(), &Step::worth);
  return steps;
}

absl::StatusOr<Narrowing::Form> Narrowing::Narrowest(Precision precision) {
  // While this form and the one in F32 are held, their layers need not be packed again.
  ABSL_ASSIGN_OR_RETURN(Form narrow, Judge(ByLayer(blueprint_, precision)));
  if (Passes(narrow)) return narrow;
  // A new version starts with the record of the one that it is made from.
  if (const PrecisionChoice& earlier = version_.record.precision;
      PrecisionOf(earlier) == precision && !earlier.wide_layers.empty()) {
    ABSL_ASSIGN_OR_RETURN(Form as_before,
                          Judge(ByLayer(blueprint_, precision, earlier.wide_layers)));
    if (Passes(as_before)) return as_before;
  }
  ABSL_ASSIGN_OR_RETURN(const auto wide, FillWithinBudget(blueprint_, weights_, version_));
  Use(wide);

  ABSL_ASSIGN_OR_RETURN(const std::vector<Step> steps, StepsToFp32(narrow));
  std::optional<Form> best;
  // A binary search for the fewest steps that will do.
  for (size_t too_few = 0, enough = steps.size(); enough - too_few > 1;) {
    const size_t count = (too_few + enough) / 2;
    std::vector<Precision> by_layer = narrow.by_layer;
    for (const Step& step : std::span(steps).first(count)) by_layer[step.layer] = step.to;
    ABSL_ASSIGN_OR_RETURN(Form form, Judge(std::move(by_layer)));
    const bool has_passed = Passes(form);
    (has_passed ? enough : too_few) = count;
    if (has_passed && NarrowLayersIn(form.by_layer) > 0) best = std::move(form);
  }
  if (best) return *std::move(best);
  return kTooInaccurate.AddTo(
      FailedPrecondition("no layer can run in ", Name(version_.config->precision),
                         " as accurately as the config asks. With all of them in it, ",
                         narrow.gates.ok() ? narrow.accuracy.ToString() : narrow.gates.message(),
                         ". Set `precision: auto`, or lower the bounds under `accuracy`"));
}

absl::StatusOr<double> Narrowing::SecondsOf(const std::shared_ptr<const PreparedModule>& form) {
  Use(form);
  std::unique_ptr<Replica> replica;
  absl::Duration least = absl::InfiniteDuration();
  const absl::Duration start = ThreadTime();
  for (int run = 0; run < 2 || (run < 20 && ThreadTime() - start < absl::Milliseconds(200));
       ++run) {
    const absl::Duration before = ThreadTime();
    ABSL_RETURN_IF_ERROR(prober_.Run(version_, replica, real_.probes[0]).outputs.status());
    least = std::min(least, ThreadTime() - before);
  }
  return absl::ToDoubleSeconds(least);
}

absl::StatusOr<PrecisionChoice> Narrowing::ChooseFastest() {
  ABSL_ASSIGN_OR_RETURN(const auto wide, FillWithinBudget(blueprint_, weights_, version_));
  ABSL_ASSIGN_OR_RETURN(double to_beat, SecondsOf(wide));
  std::optional<std::pair<Precision, Form>> best;
  for (const Precision precision : {Precision::kBf16, OnThisCpu(Precision::kInt8)}) {
    if (!CpuSupports(precision)) continue;
    absl::StatusOr<Form> form = Narrowest(precision);
    if (kTooInaccurate.IsOn(form.status())) continue;
    ABSL_RETURN_IF_ERROR(form.status());
    ABSL_ASSIGN_OR_RETURN(const double seconds, SecondsOf(form->prepared));
    if (seconds >= kWorthwhile * to_beat) continue;
    to_beat = seconds;
    best.emplace(precision, *std::move(form));
  }
  if (!best) return Unimplemented("no lower precision is both accurate enough and faster");
  return Adopt(best->first, best->second);
}

PrecisionChoice Narrowing::Adopt(Precision precision, const Form& form) {
  Use(form.prepared);
  PrecisionChoice choice{
      .name = std::string(Name(precision)),
      .accuracy = form.accuracy.ToString(),
      .had_bf16 = precision == Precision::kBf16 || precision == Precision::kInt8};
  for (size_t layer = 0; layer < form.by_layer.size(); ++layer) {
    if (blueprint_.GainsFromLowPrecision(layer) && form.by_layer[layer] != precision)
      choice.wide_layers[blueprint_.NameOf(layer)] = Name(form.by_layer[layer]);
  }
  version_.narrow_layers = NarrowLayersIn(form.by_layer);
  return choice;
}

absl::StatusOr<PrecisionChoice> Narrowing::Choose(const RecentProbes& recent,
                                                  std::span<const LowRankUpdate> updates) {
  const Precision asked = OnThisCpu(version_.config->precision);
  if (!CpuSupports(asked)) return Unimplemented("this CPU has no ", Name(asked), " instructions");
  if (candidates_.empty())
    return Unimplemented("no layer is large enough to gain from a lower precision");
  ABSL_RETURN_IF_ERROR(AddTerms(updates));
  real_ = RealInputs(version_, recent, prober_);
  if (real_.empty()) {
    return Unimplemented(
        "there were no real inputs to judge a lower precision on; give `samples` in the config, "
        "or push again once the model has had ",
        RecentProbes::kHistoryLength + 1, " different requests");
  }
  judges_gates_ = CheckGates(version_, version_.config->gates, prober_).ok();
  ABSL_RETURN_IF_ERROR(SetAsideUnusedLayers(asked == Precision::kAuto ? Precision::kFp32 : asked));
  const auto packed = version_.prepared;  // held so that its layers are not packed again
  // An adapter that keeps its base's choice shares the base's layers and batches.
  const PrecisionChoice& earlier = version_.record.precision;
  if (const Precision of_base = PrecisionOf(earlier).value_or(Precision::kFp32);
      !updates.empty() && of_base != Precision::kFp32 && CpuSupports(of_base) &&
      (asked == of_base || asked == Precision::kAuto)) {
    ABSL_ASSIGN_OR_RETURN(const Form as_base,
                          Judge(ByLayer(blueprint_, of_base, earlier.wide_layers)));
    if (Passes(as_base)) return Adopt(of_base, as_base);
  }
  if (asked == Precision::kAuto) return ChooseFastest();
  ABSL_ASSIGN_OR_RETURN(const Form form, Narrowest(asked));
  return Adopt(asked, form);
}

absl::Status Narrowing::Apply(const PrecisionChoice& choice) {
  const std::optional<Precision> precision = PrecisionOf(choice);
  if (!precision || !CpuSupports(*precision))
    return Unimplemented("this CPU lacks the instructions");
  Form form{ByLayer(blueprint_, *precision, choice.wide_layers)};
  ABSL_ASSIGN_OR_RETURN(form.prepared,
                        FillWithinBudget(blueprint_, weights_, version_, form.by_layer));
  Adopt(*precision, form);
  return absl::OkStatus();
}

}  // namespace torchd
