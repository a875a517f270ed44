// Judges a new version's failures, and ends its trial one way or the other.
#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/log/absl_log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

#include "core/base/text.h"
#include "core/rollout/activation.h"
#include "core/serving/model.h"
#include "core/version/probes.h"

namespace torchd {
namespace {

// A flood of malformed requests must not keep a thread to itself, nor a core busy.
constexpr int kMaxRounds = 20;
constexpr absl::Duration kBetweenRounds = absl::Milliseconds(50);
constexpr absl::Duration kAfterTrouble = absl::Seconds(1);

enum class Finding : uint8_t { kMalformed, kInnocent, kGuilty };

// The same names and types, but for the first dimension.
bool IsAlike(const NamedPlainValue& a, const NamedPlainValue& b) {
  if (a.name != b.name || a.value.index() != b.value.index()) return false;
  const auto* array = std::get_if<Array>(&a.value);
  if (array == nullptr) return true;
  TensorType type = std::get<Array>(b.value).type;
  if (!type.shape.empty() && !array->type.shape.empty()) type.shape[0] = array->type.shape[0];
  return type == array->type;
}

// Whether the request has the form of a sample, a gate, or one that was answered lately.
bool IsLikeAnswered(const Version& version, const Probe& probe) {
  const auto is_like = [&](const absl::StatusOr<Probe>& known) {
    return known.ok() && known->method == probe.method &&
           std::ranges::is_permutation(known->inputs, probe.inputs, IsAlike);
  };
  const auto is_like_sample = [&](const PlainValues& inputs) {
    return is_like(SampleProbe(version, inputs));
  };
  const std::shared_ptr<const Probe> recent = version.traffic->recent.Get()[probe.method];
  return (recent != nullptr && is_like(*recent)) ||
         std::ranges::any_of(version.config.samples, is_like_sample) ||
         std::ranges::any_of(version.config.gates, is_like_sample, &Gate::inputs);
}

Finding Examine(const Version& version, const Trial::Suspect& suspect, const Version& baseline) {
  const auto& [probe, fault] = suspect;
  const bool has_odd_inputs =
      FinitenessOf(FromPlain(probe->inputs).value_or(Values())) != Finiteness::kFinite;
  const absl::StatusOr<Values> outputs = Try(baseline, *probe);
  if (!outputs.ok()) {
    const bool is_well_formed =
        fault != Fault::kError || (!Takes(baseline, *probe) && IsLikeAnswered(version, *probe));
    return is_well_formed && !has_odd_inputs ? Finding::kGuilty : Finding::kMalformed;
  }
  const auto other = static_cast<Fault>(FinitenessOf(*outputs));
  if (has_odd_inputs && other != Fault::kNone && (other >= fault || fault == Fault::kError))
    return Finding::kMalformed;
  return other >= fault ? Finding::kInnocent : Finding::kGuilty;
}

}  // namespace

// The version before, and if that never proved itself, the last that did.
absl::StatusOr<std::vector<std::shared_ptr<Version>>> Model::BaselinesFor(Version& version) const {
  const std::shared_ptr<const ModelStatus> now = status();
  const Manifest& manifest = now->manifest;
  std::vector<int64_t> numbers = {manifest.rollback_target(), LastProven(manifest)};
  if (version.record.number == manifest.canary.version) numbers = {manifest.current(), 0};
  if (numbers[1] == numbers[0]) numbers.pop_back();
  std::erase(numbers, 0);
  std::vector<std::shared_ptr<Version>> baselines;
  for (const int64_t number : numbers) {
    std::shared_ptr<Version>& baseline = baselines.emplace_back(now->Resident(number));
    for (const std::shared_ptr<Version>& kept : version.trial.Kept()) {
      if (kept->record.number == number) baseline = kept;
    }
    if (baseline != nullptr) continue;
    ABSL_ASSIGN_OR_RETURN(baseline, PrepareStored(number, &version));
    version.trial.Keep(baseline);
  }
  return baselines;
}

void Model::Judge(Version& version) {
  const absl::Cleanup end = [&] { version.trial.EndJudging(); };
  for (int round = 0; round < kMaxRounds; ++round) {
    if (round > 0) absl::SleepFor(kBetweenRounds);
    if (!version.trial.HasSuspectsToJudge()) break;
    const auto baselines = BaselinesFor(version);
    if (absl::IsUnavailable(baselines.status()) || absl::IsResourceExhausted(baselines.status())) {
      ABSL_LOG_EVERY_N_SEC(WARNING, 60)
          << "model " << Quote(name())
          << ": its trial has to wait: " << baselines.status().message();
      absl::SleepFor(kAfterTrouble);
      return;
    }
    if (!baselines.ok() || baselines->empty()) {
      ABSL_LOG(WARNING) << "model " << Quote(name())
                        << ": no earlier version can be read, so there "
                        << "is no automatic rollback: " << baselines.status().message();
      version.trial.Stop();
      return;
    }
    const std::optional<std::vector<Trial::Suspect>> suspects = version.trial.TakeSuspects();
    if (!suspects) break;
    Trial::Findings findings;
    for (const Trial::Suspect& suspect : *suspects) {
      Finding finding = Examine(version, suspect, *baselines->front());
      if (finding != Finding::kGuilty && baselines->size() > 1) {
        finding = std::max(finding, Examine(version, suspect, *baselines->back()));
        if (finding == Finding::kGuilty) ++findings.inherited;
      }
      if (finding == Finding::kGuilty) ++findings.guilty;
      if (finding == Finding::kInnocent) ++findings.innocent;
    }
    if (const std::optional<Trial::Verdict> verdict = version.trial.Conclude(findings)) {
      const Version& fallback = *(verdict->is_inherited ? baselines->back() : baselines->front());
      Withdraw(version, verdict->reason, fallback.record.number);
      return;
    }
  }
  if (!version.trial.IsOver(absl::Now())) return;
  const auto acquit = [&](Plan& plan) {
    if (std::erase(plan.manifest.unproven, version.record.number) > 0)
      plan.reason = absl::StrCat("version ", version.record.number, " has passed its trial");
    plan.subject = version.record.number;
    return absl::OkStatus();
  };
  // If that cannot be written, the trial starts again at the next restart.
  if (!Change({"trial", /*is_swap=*/false}, {}, acquit).ok()) version.trial.Stop();
}

void Model::Withdraw(const Version& version, const std::string& verdict, int64_t fallback) {
  const int64_t number = version.record.number;
  bool acted = false;
  const auto withdraw = [&](Plan& plan) -> absl::Status {
    Manifest& manifest = plan.manifest;
    const bool is_current = number == manifest.current();
    acted = version.trial.active() && (is_current || number == manifest.canary.version);
    if (!acted) return absl::OkStatus();  // something else came first
    plan.subject = number;
    plan.reason = absl::StrCat("withdrew version ", number, ", as ", verdict);
    manifest.canary = {};
    while (is_current && manifest.current() != fallback && manifest.rollback_target() != 0)
      ABSL_RETURN_IF_ERROR(PlanRollback(plan));
    for (auto& [label, labelled] : manifest.labels) {
      if (labelled == number) labelled = manifest.current();
    }
    return absl::OkStatus();
  };
  if (Change({.name = "auto-rollback", .is_urgent = true}, {}, withdraw).ok() && acted)
    traffic_->observer->OnAutomaticRollback();
}

}  // namespace torchd
