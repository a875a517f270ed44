#include "core/serving/trial_judge.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/log/absl_log.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock_interface.h"
#include "absl/time/time.h"

#include "core/base/text.h"
#include "core/rollout/routing.h"
#include "core/serving/planners.h"
#include "core/version/probes.h"

namespace torchd {
namespace {

// These keep a flood of malformed requests from holding a thread, or keeping a core busy.
constexpr int kMaxRounds = 20;
constexpr absl::Duration kBetweenRounds = absl::Milliseconds(50);
constexpr absl::Duration kAfterTrouble = absl::Seconds(1);

enum class Finding : uint8_t {
  kMalformed,  // the request is at fault, and does not count
  kInnocent,   // the baseline does no better
  kGuilty,
};

// Whether two inputs have the same name and type, apart from their first dimension.
bool IsAlike(const NamedPlainValue& a, const NamedPlainValue& b) {
  if (a.name != b.name || a.value.index() != b.value.index()) return false;
  const auto* array = std::get_if<Array>(&a.value);
  if (array == nullptr) return true;
  TensorType type = std::get<Array>(b.value).type;
  if (!type.shape.empty() && !array->type.shape.empty()) type.shape[0] = array->type.shape[0];
  return type == array->type;
}

// Whether the request has the form of a sample, of a gate, or of a request that was answered
// lately.
bool IsLikeAnswered(const LiveVersion& live, const Probe& probe) {
  const auto is_like = [&](const absl::StatusOr<Probe>& known) {
    return known.ok() && known->method == probe.method &&
           std::ranges::is_permutation(known->inputs, probe.inputs, IsAlike);
  };
  const auto is_like_sample = [&](const PlainValues& inputs) {
    return is_like(SampleProbe(live.version, inputs));
  };
  const std::shared_ptr<const Probe> recent = live.traffic->recent.Get()[probe.method];
  return (recent != nullptr && is_like(*recent)) ||
         std::ranges::any_of(live.version.config->samples, is_like_sample) ||
         std::ranges::any_of(live.version.config->gates, [&](const Gate& gate) {
           return is_like(GateProbe(live.version, gate));
         });
}

Finding Examine(const LiveVersion& live, const Trial::Suspect& suspect, const Version& baseline) {
  const auto& [probe, fault] = suspect;
  const bool has_non_finite_inputs =
      FinitenessOf(FromPlain(probe->inputs).value_or(Values())) != Finiteness::kFinite;
  const absl::StatusOr<Values> outputs = Prober().Try(baseline, *probe);
  if (!outputs.ok()) {
    // The request may be meant for the new version, whose inputs can differ from the baseline's.
    const bool is_well_formed =
        fault != Fault::kError || (!Takes(baseline, *probe) && IsLikeAnswered(live, *probe));
    return is_well_formed && !has_non_finite_inputs ? Finding::kGuilty : Finding::kMalformed;
  }
  const auto other = static_cast<Fault>(FinitenessOf(*outputs));
  if (has_non_finite_inputs && other != Fault::kNone && (other >= fault || fault == Fault::kError))
    return Finding::kMalformed;
  return other >= fault ? Finding::kInnocent : Finding::kGuilty;
}

Trial::Findings ExamineAll(const LiveVersion& live, const std::vector<Trial::Suspect>& suspects,
                           const LiveVersions& baselines) {
  Trial::Findings findings;
  for (const Trial::Suspect& suspect : suspects) {
    Finding finding = Examine(live, suspect, baselines.front()->version);
    if (finding != Finding::kGuilty && baselines.size() > 1) {
      finding = std::max(finding, Examine(live, suspect, baselines.back()->version));
      if (finding == Finding::kGuilty) ++findings.inherited;
    }
    if (finding == Finding::kGuilty) ++findings.guilty;
    if (finding == Finding::kInnocent) ++findings.innocent;
  }
  return findings;
}

}  // namespace

void TrialJudge::Judge(LiveVersion& live) {
  const absl::Cleanup end = [&] { live.trial.EndJudging(); };
  absl::Clock& clock = *live.traffic->clock;
  for (int round = 0; round < kMaxRounds; ++round) {
    if (round > 0) clock.Sleep(kBetweenRounds);
    if (!live.trial.HasSuspectsToJudge()) break;
    const absl::StatusOr<LiveVersions> baselines = BaselinesFor(live);
    if (absl::IsUnavailable(baselines.status()) || absl::IsResourceExhausted(baselines.status())) {
      ABSL_LOG_EVERY_N_SEC(WARNING, 60)
          << "model " << Quote(live.version.model)
          << ": its trial has to wait: " << baselines.status().message();
      clock.Sleep(kAfterTrouble);
      return;
    }
    if (!baselines.ok() || baselines->empty()) {
      ABSL_LOG(WARNING) << "model " << Quote(live.version.model)
                        << ": no earlier version can be read, so there is no automatic rollback: "
                        << baselines.status().message();
      live.trial.Stop();
      return;
    }
    const std::optional<std::vector<Trial::Suspect>> suspects = live.trial.TakeSuspects();
    if (!suspects) break;
    if (const auto verdict = live.trial.Conclude(ExamineAll(live, *suspects, *baselines))) {
      Withdraw(live, verdict->reason,
               (verdict->is_inherited ? baselines->back() : baselines->front())->number());
      return;
    }
  }
  if (live.trial.IsOver(clock.TimeNow())) Acquit(live);
}

absl::StatusOr<LiveVersions> TrialJudge::BaselinesFor(const LiveVersion& live) {
  const std::shared_ptr<const ModelStatus> status = router_.status();
  LiveVersions baselines;
  for (const int64_t number : BaselinesOf(status->manifest, live.number())) {
    std::shared_ptr<LiveVersion>& baseline = baselines.emplace_back(status->Resident(number));
    if (const absl::MutexLock lock(mutex_); baseline == nullptr) {
      const auto loaded = std::ranges::find(baselines_, number, &LiveVersion::number);
      if (loaded != baselines_.end()) baseline = *loaded;
    }
    if (baseline != nullptr) continue;
    Prober prober;
    ABSL_ASSIGN_OR_RETURN(baseline, resident_set_.LoadStored(number, status->resident,
                                                             ResidentSet::Use::kOther, prober));
    const absl::MutexLock lock(mutex_);
    baselines_.push_back(baseline);
  }
  return baselines;
}

void TrialJudge::DropUnusedBaselines() {
  const std::shared_ptr<const ModelStatus> status = router_.status();
  const auto is_unused = [&](const std::shared_ptr<LiveVersion>& baseline) {
    return std::ranges::none_of(status->resident, [&](const std::shared_ptr<LiveVersion>& live) {
      return live->trial.active() &&
             std::ranges::count(BaselinesOf(status->manifest, live->number()), baseline->number()) >
                 0;
    });
  };
  const absl::MutexLock lock(mutex_);
  std::erase_if(baselines_, is_unused);
}

void TrialJudge::Withdraw(const LiveVersion& live, const std::string& reason, int64_t fallback) {
  const int64_t number = live.number();
  bool acted = false;
  const auto withdraw = [&](Plan& plan) -> absl::Status {
    Manifest& manifest = plan.manifest;
    const bool is_current = number == manifest.current();
    acted = live.trial.active() && (is_current || number == manifest.canary.version);
    if (!acted) return absl::OkStatus();  // another change has taken its traffic already
    plan.subject = number;
    plan.reason = absl::StrCat("withdrew version ", number, ", as ", reason);
    manifest.canary = {};
    while (is_current && manifest.current() != fallback && manifest.rollback_target() != 0)
      ABSL_RETURN_IF_ERROR(changes::Rollback().plan(plan));
    for (auto& [label, labelled] : manifest.labels) {
      if (labelled == number) labelled = manifest.current();
    }
    return absl::OkStatus();
  };
  if (committer_.Commit({.action = "auto-rollback", .plan = withdraw, .is_urgent = true}).ok() &&
      acted)
    live.traffic->observer->OnAutomaticRollback();
}

void TrialJudge::Acquit(LiveVersion& live) {
  const auto acquit = [number = live.number()](Plan& plan) {
    if (std::erase(plan.manifest.unproven, number) > 0)
      plan.reason = absl::StrCat("version ", number, " has passed its trial");
    plan.subject = number;
    return absl::OkStatus();
  };
  // If this cannot be stored, the trial starts again at the next restart.
  if (!committer_.Commit({.action = "trial", .plan = acquit, .is_swap = false}).ok())
    live.trial.Stop();
}

}  // namespace torchd
