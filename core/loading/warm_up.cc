#include "core/loading/warm_up.h"

#include <algorithm>
#include <utility>

#include "absl/log/absl_log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

#include "core/base/text.h"
#include "core/tensor/errors.h"
#include "core/tensor/run_guard.h"
#include "core/version/answers.h"
#include "core/version/batching.h"
#include "core/version/probes.h"
#include "core/version/run.h"

namespace torchd {
namespace {

// TorchScript profiles a method's first run and optimises it for the second.
constexpr int kRunsOfNewCode = 3;

constexpr std::string_view kRecentRequest = "a recent request that version ";

bool AllowsNonFinite(const Version& version) {
  return version.config.checkpoint.allow_non_finite || version.record.allows_non_finite;
}

// Fails if one of `outputs` is NaN or infinite, and was not `before`.
absl::Status CheckAsFinite(const Values& outputs, const Values& before) {
  for (const NamedValue& now : outputs) {
    const auto old = std::ranges::find(before, now.name, &NamedValue::name);
    const Finiteness finiteness = FinitenessOf(now);
    if (old == before.end() || finiteness <= FinitenessOf(*old)) continue;
    return absl::InternalError(absl::StrCat(
        "its output ", Quote(now.name), " has ",
        finiteness == Finiteness::kHasNan ? "NaN" : "an infinity",
        "; if that is intended, push with --allow-non-finite, or set checkpoint.allow_non_finite"));
  }
  return absl::OkStatus();
}

// For a request that the version need not answer.
absl::Status CompareFiniteness(const Version& version, const Version& current, const Probe& probe) {
  if (AllowsNonFinite(version)) return absl::OkStatus();
  const Values outputs = Try(version, probe).value_or(Values());
  if (FinitenessOf(outputs) == Finiteness::kFinite) return absl::OkStatus();
  return CheckAsFinite(outputs, Try(current, probe).value_or(Values()));
}

// A sample must be answered, with whatever outputs; a real request only as well as `current` does.
absl::Status Compare(const Version& version, const Version* current, const Probe& probe,
                     bool is_sample) {
  const absl::StatusOr<Values> outputs = Try(version, probe);
  if (is_sample && !outputs.ok()) return outputs.status();
  const bool suspect =
      !outputs.ok() || (!AllowsNonFinite(version) && FinitenessOf(*outputs) != Finiteness::kFinite);
  // With the same module and the same tensors, it has the same outputs.
  if (current == nullptr ||
      (!suspect && (is_sample || (current->module == version.module &&
                                  current->record.fit.sources == version.record.fit.sources))))
    return absl::OkStatus();

  const absl::StatusOr<Values> before = Try(*current, probe);
  if (!before.ok()) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(outputs.status());
  for (const NamedValue& old : *before) {
    if (!is_sample && std::ranges::count(*outputs, old.name, &NamedValue::name) == 0)
      return absl::InternalError(absl::StrCat("it gives no output ", Quote(old.name)));
  }
  return AllowsNonFinite(version) ? absl::OkStatus() : CheckAsFinite(*outputs, *before);
}

absl::Status Refusal(std::string_view what, const absl::Status& failure) {
  return {IsShortOfMemory(failure) ? failure.code() : absl::StatusCode::kFailedPrecondition,
          absl::StrCat("the version cannot answer ", what, ": ", failure.message())};
}

// A config.pbtxt with other inputs or outputs means to leave the old requests behind, unless the
// module cannot take what it declares.
bool ChangesItsValuesOnPurpose(const Version& version, const Version& current) {
  const DeclaredValues& now = version.config.declared;
  const DeclaredValues& before = current.config.declared;
  return !now.inputs.empty() && version.zeros_result.ok() &&
         (now.inputs != before.inputs ||
          !std::ranges::equal(now.outputs, before.outputs, {}, &DeclaredValue::name,
                              &DeclaredValue::name));
}

void WarnOfOtherDTypes(const Version& version) {
  for (const ValueSpec& spec : version.interface.signatures()[0].inputs) {
    if (!spec.example || !spec.dtype || *spec.dtype == spec.example->dtype) continue;
    ABSL_LOG(WARNING) << "model " << Quote(version.traffic->model) << ": the config makes input "
                      << Quote(spec.name) << " " << Name(*spec.dtype)
                      << ", but the module was traced with " << Name(spec.example->dtype);
  }
}

enum class Origin : uint8_t { kSample, kRequest, kZeros };

void WarmOn(const absl::StatusOr<Probe>& probe, Origin origin, int runs, Version& version) {
  if (!probe.ok()) return;
  std::unique_ptr<Replica> replica;
  RunResult result;
  for (int run = 0; run < runs; ++run) {
    const RunResult before = std::exchange(result, RunProbe(version, replica, *probe));
    if (origin == Origin::kZeros) version.zeros_result = result.outputs.status();
    if (!result.outputs.ok()) return;
    version.has_masks |=
        origin != Origin::kRequest && FinitenessOf(*result.outputs) == Finiteness::kHasInfinity;
    if (run == 0) continue;
    version.is_random |= !CatchErrors([&]() -> absl::StatusOr<bool> {
                            return SameAnswers(*before.outputs, *result.outputs);
                          }).value_or(true);
  }
  // Clients cast to the examples' dtypes, so one client's request must not become another's
  // example.
  if (origin != Origin::kRequest)
    version.interface.Learn(probe->method, probe->inputs, *result.outputs);
  // Zeros are too alike to show whether a batch's rows affect each other.
  if (origin == Origin::kZeros || probe->method != version.config.method ||
      version.batching.stopped())
    return;
  const Values inputs = FromPlain(probe->inputs).value_or(Values());
  if (const std::string form = FormOf(version, inputs);
      RowsOf(inputs) > 0 && version.batching.Claim(form)) {
    DecideBatching(version, replica, form, *probe);
  }
}

}  // namespace

void WarmUp(Version& version, const Version* current) {
  const bool is_known = current != nullptr && current->module == version.module;
  const int runs = is_known ? 1 : kRunsOfNewCode;
  version.is_random = is_known && current->is_random;
  for (const PlainValues& sample : version.config.samples)
    WarmOn(SampleProbe(version, sample), Origin::kSample, runs, version);
  if (!version.config.samples.empty()) return;
  for (const Gate& gate : version.config.gates)
    WarmOn(SampleProbe(version, gate.inputs), Origin::kSample, runs, version);
  const RecentRequests::ByMethod recent = version.traffic->recent.Get();
  for (const auto& [method, probe] : recent) WarmOn(*probe, Origin::kRequest, runs, version);
  // After a real request, zeros only show what the outputs are like.
  if (version.config.gates.empty()) {
    WarnOfOtherDTypes(version);
    WarmOn(ZerosProbe(version), Origin::kZeros, recent.contains(version.config.method) ? 1 : runs,
           version);
  }
  if (!version.zeros_result.ok() && !version.config.declared.inputs.empty())
    version.interface.ForgetExamples();
}

absl::Status CheckAnswers(const Version& version, const Version* current) {
  // Any other failure on zeros may be down to their values.
  if (IsDeclaredMismatch(version.zeros_result))
    return absl::InvalidArgumentError(version.zeros_result.message());
  for (size_t i = 0; i < version.config.samples.size(); ++i) {
    const absl::StatusOr<Probe> probe = SampleProbe(version, version.config.samples[i]);
    const absl::Status answered =
        probe.ok() ? Compare(version, current, *probe, true) : probe.status();
    if (!answered.ok()) return Refusal(absl::StrCat("sample ", i + 1, " of its config"), answered);
  }
  if (!version.config.samples.empty() || current == nullptr) return absl::OkStatus();
  RecentRequests::ByMethod recent;
  if (!ChangesItsValuesOnPurpose(version, *current)) recent = version.traffic->recent.Get();
  for (const auto& [method, probe] : recent) {
    if (const absl::Status answered = Compare(version, current, *probe, false); !answered.ok())
      return Refusal(absl::StrCat(kRecentRequest, current->record.number, " answers"), answered);
  }
  if (recent.contains(version.config.method)) return absl::OkStatus();
  const absl::StatusOr<Probe> made_up = MadeUpProbe(version);
  absl::Status finite =
      made_up.ok() ? CompareFiniteness(version, *current, *made_up) : absl::OkStatus();
  if (finite.ok()) return finite;
  return Refusal(absl::StrCat("made-up inputs as version ", current->record.number, " does"),
                 finite);
}

bool FailedOnRecentRequest(const absl::Status& status) {
  return absl::IsFailedPrecondition(status) && absl::StrContains(status.message(), kRecentRequest);
}

}  // namespace torchd
