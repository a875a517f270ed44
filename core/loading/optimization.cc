#include "core/loading/optimization.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/log/absl_log.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

#include "core/base/text.h"
#include "core/loading/forms.h"
#include "core/loading/narrowing.h"
#include "core/tensor/errors.h"
#include "core/version/answers.h"
#include "core/version/probes.h"

namespace torchd {
namespace {

// For checking a form in F32, which any input will do for.
Expectations PlainAnswers(const Version& version, const RecentProbes& recent, Prober& prober) {
  Expectations all;
  const auto add = [&](const absl::StatusOr<Probe>& given) {
    for (const Probe& probe : ModuleProbes(version, given)) all.Add(version, probe, prober);
  };
  for (const PlainValues& sample : version.config->samples) add(SampleProbe(version, sample));
  if (!all.empty()) return all;
  for (const Gate& gate : version.config->gates) add(GateProbe(version, gate));
  if (all.empty()) {
    add(ExampleProbe(version));
    add(MadeUpProbe(version));  // an example is often all zeros
  }
  if (all.empty()) add(ZerosProbe(version));
  for (const auto& [method, probe] : recent.Get()) {
    if (Takes(version, *probe)) add(*probe);
  }
  return all;
}

// Returns the largest error, as a share of an answer's norm.
absl::StatusOr<double> ErrorOf(const Version& version, const Expectations& expected,
                               Prober& prober) {
  const absl::StatusOr<std::vector<Values>> answers = AnswersTo(expected.probes, version, prober);
  if (!answers.ok()) return Internal("that form fails: ", answers.status().message());
  double error = 0;
  for (size_t i = 0; i < answers->size(); ++i) {
    const std::optional<Distance> distance = DistanceBetween(expected.outputs[i], (*answers)[i]);
    if (!distance) return Internal("that form's outputs have other shapes");
    error = std::max(error, distance->relative());
    if (!SameAnswers(expected.outputs[i], (*answers)[i]))
      return Internal(absl::StrFormat("that form's answers differ, by %.2g of their norm", error));
  }
  return error;
}

std::string LayersIn(size_t count, std::string_view precision) {
  return absl::StrCat(count, count == 1 ? " layer in " : " layers in ", precision);
}

// Leaves the version's plain form in place wherever it fails.
class Optimizer {
 public:
  Optimizer(Version& version, WeightReader& weights, const RecentProbes& recent, Prober& prober)
      : version_(version),
        weights_(weights),
        recent_(recent),
        prober_(prober),
        plain_(version.prepared),
        blueprint_(CatchErrors([this] { return Plan(); })) {}

  // Any failure only leaves the version slower. `why` says why it is not in a lower precision.
  void UseFp32(const absl::Status& why = absl::OkStatus()) {
    const absl::Status outcome = OrPlain([this] { return TryFp32(); });
    if (!outcome.ok()) version_.optimization = absl::StrCat("no, because ", outcome.message());
    if (outcome.ok() && !why.ok())
      absl::StrAppend(&version_.optimization, "; not in a lower precision, because ",
                      why.message());
    if (!why.ok() && version_.config->precision != Precision::kAuto) {
      Warn(outcome.ok() ? "in fp32" : "as it is", why);
    } else if (!outcome.ok() && !absl::IsUnimplemented(outcome)) {
      Warn("as it is", outcome);
    }
  }

  // As Narrowing::Choose. A failure of any other kind also leaves the version to run in F32.
  absl::Status Narrow(PrecisionChoice& choice, std::span<const LowRankUpdate> updates = {}) {
    return OrPlain([&]() -> absl::Status {
      // The plain form cannot take terms, so the form in F32 has to give the expected answers.
      if (!updates.empty()) {
        ABSL_RETURN_IF_ERROR(TryFp32());
      }
      ABSL_ASSIGN_OR_RETURN(
          choice, Narrowing(version_, **blueprint_, weights_, prober_).Choose(recent_, updates));
      version_.optimization = DescribeNarrowForm(version_, choice);
      return absl::OkStatus();
    });
  }

  absl::Status NarrowAs(const PrecisionChoice& choice) {
    return OrPlain([&]() -> absl::Status {
      ABSL_RETURN_IF_ERROR(Narrowing(version_, **blueprint_, weights_, prober_).Apply(choice));
      version_.optimization = DescribeNarrowForm(version_, choice);
      return absl::OkStatus();
    });
  }

 private:
  absl::StatusOr<std::shared_ptr<const Blueprint>> Plan() const {
    const ModelConfig& config = *version_.config;
    if (auto known = std::exchange(version_.blueprint, nullptr); known && known->Suits(weights_))
      return known;
    if (!config.optimize) return Unimplemented("the config turns it off");
    if (!config.device.starts_with("cpu")) return Unimplemented("it is not on the CPU");
    if (!config.kinds.empty()) return Unimplemented("tracking kinds needs unfused operators");
    if (!CpuSupports(Precision::kFp32)) return Unimplemented("this CPU lacks AVX2");
    ABSL_RETURN_IF_ERROR(version_.why_no_blueprint);
    absl::StatusOr<std::shared_ptr<const Blueprint>> made = version_.module->Optimize(weights_);
    if (absl::IsUnimplemented(made.status())) version_.why_no_blueprint = made.status();
    return made;
  }

  void Warn(std::string_view how, const absl::Status& why) const {
    ABSL_LOG(WARNING) << "model " << Quote(version_.model) << " version " << version_.record.number
                      << " runs " << how << ", not optimized in "
                      << Name(version_.config->precision) << ", because " << why.message();
  }

  absl::Status OrPlain(absl::FunctionRef<absl::Status()> attempt) {
    absl::Status outcome = blueprint_.ok() ? CatchErrors(attempt) : blueprint_.status();
    version_.terms.clear();
    if (!outcome.ok()) version_.prepared = plain_;
    if (outcome.ok() && (*blueprint_)->is_reusable()) version_.blueprint = *blueprint_;
    return outcome;
  }

  absl::Status TryFp32() {
    const Expectations expected = PlainAnswers(version_, recent_, prober_);
    version_.awaits_request = expected.empty();
    if (expected.empty())
      return Unimplemented("it has had no input to be checked on; its first request will do");
    // Both forms are in memory until the new one has been checked.
    ABSL_ASSIGN_OR_RETURN(version_.prepared, FillWithinBudget(**blueprint_, weights_, version_));
    const absl::StatusOr<double> error =
        CatchErrors([&] { return ErrorOf(version_, expected, prober_); });
    if (!error.ok()) {
      version_.prepared = plain_;
      return ErrorOf(version_, expected, prober_).ok()
                 ? error.status()
                 : Unimplemented("its answers are random, so they cannot be checked");
    }
    version_.optimization =
        absl::StrFormat("%s, with an error of %.1e at warm-up",
                        LayersIn(version_.prepared->packed_layers(), "fp32"), *error);
    return absl::OkStatus();
  }

  Version& version_;
  WeightReader& weights_;
  const RecentProbes& recent_;
  Prober& prober_;
  const std::shared_ptr<const PreparedModule> plain_;
  const absl::StatusOr<std::shared_ptr<const Blueprint>> blueprint_;
};

}  // namespace

std::string DescribeNarrowForm(const Version& version, const PrecisionChoice& choice) {
  std::map<Precision, size_t, std::greater<>> counts;  // the narrowest first
  for (const auto& layer : version.prepared->weights().layers) ++counts[layer->precision()];
  std::string text;
  size_t left = counts.size();
  for (const auto& [precision, count] : counts) {
    --left;
    absl::StrAppend(&text, text.empty() ? LayersIn(count, Name(precision))
                                        : absl::StrCat(left > 0 ? ", " : " and ", count, " in ",
                                                       Name(precision)));
  }
  const bool is_wider = choice.had_bf16 && !CpuSupports(Precision::kBf16);
  return absl::StrCat(text, is_wider ? "; with BF16, which this CPU lacks, " : "; ",
                      choice.accuracy);
}

bool Refill(Version& version, std::shared_ptr<const Blueprint> proven, WeightReader& weights) {
  if (version.config->precision != Precision::kFp32 || !proven->IsProvenFor(weights)) return false;
  // After a failure, the plain module says what is wrong.
  absl::StatusOr<std::shared_ptr<const PreparedModule>> filled =
      FillWithinBudget(*proven, weights, version);
  if (!filled.ok()) return false;
  version.prepared = *std::move(filled);
  version.blueprint = std::move(proven);
  version.optimization = LayersIn(version.prepared->packed_layers(), "fp32") +
                         ", in a form that was checked on earlier weights";
  return true;
}

absl::Status OptimizeAndRecord(Version& version, WeightReader& weights,
                               std::span<const LowRankUpdate> updates, const RecentProbes& recent,
                               Prober& prober) {
  Optimizer optimizer(version, weights, recent, prober);
  PrecisionChoice choice{std::string(Name(Precision::kFp32))};
  if (version.config->precision == Precision::kFp32) {
    optimizer.UseFp32();
  } else if (const absl::Status narrowed = optimizer.Narrow(choice, updates); !narrowed.ok()) {
    if (kTooInaccurate.IsOn(narrowed)) return narrowed;
    optimizer.UseFp32(narrowed);
  }
  version.record.precision = std::move(choice);
  return absl::OkStatus();
}

absl::Status OptimizeAsRecorded(Version& version, WeightReader& weights, const RecentProbes& recent,
                                Prober& prober) {
  const PrecisionChoice& recorded = version.record.precision;
  if (version.config->precision == Precision::kFp32) {
    Optimizer(version, weights, recent, prober).UseFp32();
  } else if (recorded.name.empty()) {
    // Format 1 recorded no choice, so it is made again, in the same way at each start.
    const RecentProbes none;
    Optimizer optimizer(version, weights, none, prober);
    PrecisionChoice choice;
    if (const absl::Status narrowed = optimizer.Narrow(choice); !narrowed.ok())
      optimizer.UseFp32(narrowed);
  } else if (recorded.name == Name(Precision::kFp32)) {
    Optimizer(version, weights, recent, prober)
        .UseFp32(Unimplemented("it passed its checks in fp32; the next version tries again"));
  } else if (const absl::Status narrowed =
                 Optimizer(version, weights, recent, prober).NarrowAs(recorded);
             !narrowed.ok()) {
    return {absl::IsResourceExhausted(narrowed) ? narrowed.code()
                                                : absl::StatusCode::kFailedPrecondition,
            absl::StrCat("it passed its checks in ", recorded.name,
                         ", and cannot run in that here: ", narrowed.message())};
  }
  return absl::OkStatus();
}

}  // namespace torchd
