#include "core/loading/optimization.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "absl/log/absl_log.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

#include "core/base/text.h"
#include "core/loading/gates.h"
#include "core/tensor/errors.h"
#include "core/tensor/prefault.h"
#include "core/tensor/run_guard.h"
#include "core/version/answers.h"
#include "core/version/probes.h"

namespace torchd {
namespace {

// The user chose the lower precision, so only an error large enough to be a bug is refused. Gates
// can be stricter.
constexpr double kMaxReducedError = 0.25;

struct Expectation {
  Probe probe;
  Values outputs;  // of the plain module
};

absl::StatusOr<Values> AnswerOf(const Version& version, const Probe& probe, Prober& prober) {
  std::unique_ptr<Replica> replica;
  return prober.Run(version, replica, probe).outputs;
}

// The unoptimised module's answers, for checking the optimised one. Recent requests only add to
// other inputs: a restart has none, and must still reach the same decision.
std::vector<Expectation> Expectations(const Version& version, const RecentProbes& recent,
                                      Prober& prober) {
  std::vector<Expectation> all;
  const auto add = [&](const absl::StatusOr<Probe>& given) {
    for (const Probe& probe : ModuleProbes(version, given)) {
      if (absl::StatusOr<Values> outputs = AnswerOf(version, probe, prober); outputs.ok())
        all.push_back({probe, *std::move(outputs)});
    }
  };
  for (const PlainValues& sample : version.config->samples) add(SampleProbe(version, sample));
  if (!all.empty()) return all;
  for (const Gate& gate : version.config->gates) add(GateProbe(version, gate));
  if (all.empty()) {
    add(ExampleProbe(version));
    add(MadeUpProbe(version));  // an example is often all zeros
  }
  if (all.empty()) add(ZerosProbe(version));
  if (all.empty() || version.config->precision != Precision::kFp32) return all;
  for (const auto& [method, probe] : recent.Get()) {
    if (Takes(version, *probe)) add(*probe);
  }
  return all;
}

// Returns the largest error, as a share of an answer's norm.
absl::StatusOr<double> ErrorOf(const Version& version, std::span<const Expectation> expectations,
                               Prober& prober) {
  double error = 0;
  for (const auto& [probe, expected] : expectations) {
    const absl::StatusOr<Values> outputs = AnswerOf(version, probe, prober);
    if (!outputs.ok()) return Internal("that form fails: ", outputs.status().message());
    const std::optional<Distance> distance = DistanceBetween(expected, *outputs);
    if (!distance) return Internal("that form's outputs have other shapes");
    error = std::max(error, distance->relative());
    if (version.config->precision == Precision::kFp32 ? !SameAnswers(expected, *outputs)
                                                      : !(error <= kMaxReducedError)) {
      return Internal(absl::StrFormat("that form's answers differ, by %.2g of their norm", error));
    }
  }
  return error;
}

// A packed layer is usually as large as the plain one, but Winograd's weights are four times as
// large, so the allocations are watched too.
absl::StatusOr<std::unique_ptr<PreparedModule>> FillWithinBudget(const Blueprint& blueprint,
                                                                 WeightReader& weights,
                                                                 const Version& version) {
  MemoryBudget& budget = *version.budget;
  const std::vector<uint64_t> sizes = blueprint.SizesToAdd(weights);
  ABSL_ASSIGN_OR_RETURN(const MemoryBudget::Reservation room,
                        budget.Reserve(std::reduce(sizes.begin(), sizes.end())));
  uint64_t mapped = 0;  // in a lower precision the sizes are too high, and pages would go to waste
  for (const uint64_t size : sizes)
    mapped += size >= kMappedSize && version.config->precision == Precision::kFp32 ? size : 0;
  budget.Refresh();
  const RunLimits limits{.max_bytes_in_process = budget.max_tensor_bytes()};
  const RunGuard guard(limits);
  absl::StatusOr<std::unique_ptr<PreparedModule>> optimized;
  RunWithPrefaulting(mapped,
                     [&] { optimized = CatchErrors([&] { return blueprint.Fill(weights); }); });
  ABSL_RETURN_IF_ERROR(guard.verdict());
  return optimized;
}

std::string DescribePacking(const Version& version) {
  const size_t layers = version.prepared->packed_layers();
  return absl::StrCat(layers, layers == 1 ? " layer in " : " layers in ",
                      Name(version.config->precision));
}

// The faster form is kept only if it passes `gates` too.
absl::StatusOr<std::string> TryOptimizing(Version& version, WeightReader& weights,
                                          const RecentProbes& recent, Prober& prober,
                                          std::span<const Gate> gates) {
  const ModelConfig& config = *version.config;
  if (!config.optimize) return Unimplemented("the config turns it off");
  if (!config.device.starts_with("cpu")) return Unimplemented("it is not on the CPU");
  if (!config.kinds.empty()) return Unimplemented("tracking kinds needs unfused operators");
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<const Blueprint> blueprint,
                        version.module->Optimize(weights, config.precision));
  const std::vector<Expectation> expectations = Expectations(version, recent, prober);
  if (expectations.empty())
    return Unimplemented("it has no input to be checked on; give `samples` in its config");
  // Both forms are in memory until the new one has been checked.
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<const PreparedModule> other,
                        FillWithinBudget(*blueprint, weights, version));
  std::swap(version.prepared, other);
  const absl::StatusOr<double> error = CatchErrors([&]() -> absl::StatusOr<double> {
    ABSL_RETURN_IF_ERROR(CheckGates(version, gates, prober));
    return ErrorOf(version, expectations, prober);
  });
  if (error.ok()) {
    if (blueprint->is_reusable()) version.blueprint = std::move(blueprint);
    return absl::StrFormat("%s, with an error of %.1e at warm-up", DescribePacking(version),
                           *error);
  }
  std::swap(version.prepared, other);
  const auto repeats = [&](const Expectation& first) {
    return SameAnswers(first.outputs, AnswerOf(version, first.probe, prober).value_or(Values()));
  };
  return std::ranges::all_of(expectations, repeats)
             ? error.status()
             : Unimplemented("its answers are random, so they cannot be checked");
}

// On failure the version stays unoptimised, and the status says why.
absl::Status Optimize(Version& version, WeightReader& weights, const RecentProbes& recent,
                      Prober& prober, std::span<const Gate> gates = {}) {
  const absl::StatusOr<std::string> outcome =
      CatchErrors([&] { return TryOptimizing(version, weights, recent, prober, gates); });
  version.optimization =
      outcome.ok() ? *outcome : absl::StrCat("no, because ", outcome.status().message());
  if (!outcome.ok() &&
      (!absl::IsUnimplemented(outcome.status()) || version.config->precision != Precision::kFp32)) {
    ABSL_LOG(WARNING) << "model " << Quote(version.model) << " version " << version.record.number
                      << " runs as it is, not optimized in " << Name(version.config->precision)
                      << ", because " << outcome.status().message();
  }
  return outcome.status();
}

}  // namespace

bool Refill(Version& version, std::shared_ptr<const Blueprint> proven, WeightReader& weights) {
  if (version.config->precision != Precision::kFp32 || !proven->IsProvenFor(weights)) return false;
  // After a failure, the plain module says what is wrong.
  absl::StatusOr<std::unique_ptr<PreparedModule>> filled =
      FillWithinBudget(*proven, weights, version);
  if (!filled.ok()) return false;
  version.prepared = *std::move(filled);
  version.blueprint = std::move(proven);
  version.optimization =
      DescribePacking(version) + ", in a form that was checked on earlier weights";
  return true;
}

void OptimizeAndRecord(Version& version, WeightReader& weights, const RecentProbes& recent,
                       Prober& prober) {
  const bool is_optimized = Optimize(version, weights, recent, prober).ok();
  version.record.precision = Name(is_optimized ? version.config->precision : Precision::kFp32);
}

absl::Status OptimizeAsRecorded(Version& version, WeightReader& weights, const RecentProbes& recent,
                                Prober& prober) {
  const std::string& recorded = version.record.precision;
  if (version.config->precision == Precision::kFp32) {
    Optimize(version, weights, recent, prober).IgnoreError();  // both forms give the same answers
  } else if (recorded.empty()) {
    // Format 1 does not say what the version passed its gates in.
    Optimize(version, weights, recent, prober, version.config->gates).IgnoreError();
  } else if (recorded != Name(version.config->precision)) {
    version.optimization = absl::StrCat("no, because it passed its checks in ", recorded,
                                        "; the next version tries again");
  } else if (const absl::Status optimized = Optimize(version, weights, recent, prober);
             !optimized.ok()) {
    return {absl::IsResourceExhausted(optimized) ? optimized.code()
                                                 : absl::StatusCode::kFailedPrecondition,
            absl::StrCat("it passed its checks in ", recorded,
                         ", and cannot run in that here: ", optimized.message())};
  }
  return absl::OkStatus();
}

}  // namespace torchd
