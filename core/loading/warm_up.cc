#include "core/loading/warm_up.h"

#include <algorithm>
#include <utility>

#include "absl/log/absl_log.h"
#include "absl/strings/str_cat.h"

#include "core/base/text.h"
#include "core/tensor/errors.h"
#include "core/tensor/run_guard.h"
#include "core/version/answers.h"
#include "core/version/probes.h"

namespace torchd {
namespace {

// TorchScript profiles a method's first run and optimises it for the second.
constexpr int kRunsOfNewCode = 3;

bool AllowsNonFinite(const Version& version) {
  return version.config->checkpoint.allow_non_finite || version.record.allows_non_finite;
}

// Fails if an output has NaN or an infinity, and the same output in `before` did not.
absl::Status CheckAsFinite(const Values& outputs, const Values& before) {
  for (const NamedValue& now : outputs) {
    const auto old = std::ranges::find(before, now.name, &NamedValue::name);
    const Finiteness finiteness = FinitenessOf(now);
    if (old == before.end() || finiteness <= FinitenessOf(*old)) continue;
    return Internal(
        "its output ", Quote(now.name), " has ",
        finiteness == Finiteness::kHasNan ? "NaN" : "an infinity",
        "; if that is intended, push with --allow-non-finite, or set checkpoint.allow_non_finite");
  }
  return absl::OkStatus();
}

// Like Compare, but the version may fail on `probe`. Only new NaNs and infinities are refused.
absl::Status CompareFiniteness(const Version& version, const Version& current, const Probe& probe,
                               Prober& prober) {
  if (AllowsNonFinite(version)) return absl::OkStatus();
  const Values outputs = prober.Try(version, probe).value_or(Values());
  if (FinitenessOf(outputs) == Finiteness::kFinite) return absl::OkStatus();
  return CheckAsFinite(outputs, prober.Try(current, probe).value_or(Values()));
}

// The version must answer a sample. It must answer a real request only if `current` does, and then
// with all of `current`'s outputs. Either way, new NaNs and infinities are refused.
absl::Status Compare(const Version& version, const Version* current, const Probe& probe,
                     bool is_sample, Prober& prober) {
  const absl::StatusOr<Values> outputs = prober.Try(version, probe);
  if (is_sample && !outputs.ok()) return outputs.status();
  const bool suspect =
      !outputs.ok() || (!AllowsNonFinite(version) && FinitenessOf(*outputs) != Finiteness::kFinite);
  // A version with the same module and tensor names as `current` has the same output names.
  if (current == nullptr ||
      (!suspect && (is_sample || (current->module == version.module &&
                                  current->record.fit.sources == version.record.fit.sources))))
    return absl::OkStatus();

  const absl::StatusOr<Values> before = prober.Try(*current, probe);
  if (!before.ok()) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(outputs.status());
  // A task's lists are as long as its findings.
  const bool keeps_outputs = !is_sample && version.interface.TaskOf(probe.method) == nullptr;
  for (const NamedValue& old : *before) {
    if (keeps_outputs && std::ranges::count(*outputs, old.name, &NamedValue::name) == 0)
      return Internal("it gives no output ", Quote(old.name));
  }
  return AllowsNonFinite(version) ? absl::OkStatus() : CheckAsFinite(*outputs, *before);
}

absl::Status Refusal(std::string_view what, const absl::Status& failure) {
  return {kShortOfMemory.IsOn(failure) ? failure.code() : absl::StatusCode::kFailedPrecondition,
          absl::StrCat("the version cannot answer ", what, ": ", failure.message())};
}

// A config.pbtxt that declares different inputs or outputs breaks old requests on purpose. That is
// believed only if the module ran on zeros of the declared types.
bool ChangesItsValuesOnPurpose(const Version& version, const Version& current) {
  const DeclaredValues& now = version.config->declared;
  const DeclaredValues& before = current.config->declared;
  return !now.inputs.empty() && version.zeros_result.ok() &&
         (now.inputs != before.inputs ||
          !std::ranges::equal(now.outputs, before.outputs, {}, &DeclaredValue::name,
                              &DeclaredValue::name));
}

// A change must not take a working method away, as damaged or half-written assets would. A version
// that is made with --create starts afresh.
absl::Status CheckKeepsTasks(const Version& version, const Version& current) {
  const Processing& own = *version.interface.processing();
  if (version.record.origin == "create") return absl::OkStatus();
  for (const Task& task : current.interface.processing()->tasks) {
    if (version.interface.Find(task.signature.method).ok()) continue;
    return FailedPrecondition(
        "the version would lose the method ", Quote(task.signature.method), ", because ",
        own.WhyMissing(),
        own.problems.empty()
            ? "; if you intend that, use `push --create`, or unload the model first"
            : "");
  }
  return absl::OkStatus();
}

void WarnOfOtherDTypes(const Version& version) {
  for (const ValueSpec& spec : version.interface.signatures()[0].inputs) {
    if (!spec.example || !spec.dtype || *spec.dtype == spec.example->dtype) continue;
    ABSL_LOG(WARNING) << "model " << Quote(version.model) << ": the config makes input "
                      << Quote(spec.name) << " " << Name(*spec.dtype)
                      << ", but the module was traced with " << Name(spec.example->dtype);
  }
}

enum class Origin : uint8_t { kSample, kRequest, kZeros };

// Returns whether the version answered.
bool WarmOn(const Probe& probe, Origin origin, int runs, Version& version, Prober& prober) {
  std::unique_ptr<Replica> replica;
  RunResult result;
  for (int run = 0; run < runs; ++run) {
    const RunResult before = std::exchange(result, prober.Run(version, replica, probe));
    if (origin == Origin::kZeros) version.zeros_result = result.outputs.status();
    if (!result.outputs.ok()) return false;
    version.has_masks |=
        origin != Origin::kRequest && FinitenessOf(*result.outputs) == Finiteness::kHasInfinity;
    if (run == 0) continue;
    version.is_random |= !CatchErrors([&]() -> absl::StatusOr<bool> {
                            return SameAnswers(*before.outputs, *result.outputs);
                          }).value_or(true);
  }
  // Clients cast inputs to the examples' dtypes, so a client's request must not become an example.
  if (origin != Origin::kRequest)
    version.interface.Learn(probe.method, probe.inputs, *result.outputs);
  return true;
}

}  // namespace

std::vector<Probe> WarmUp(Version& version, const Version* sibling, const RecentProbes& recent,
                          Prober& prober) {
  const bool is_known = sibling != nullptr && sibling->module == version.module;
  const int runs = is_known ? 1 : kRunsOfNewCode;
  version.is_random = is_known && sibling->is_random;
  std::vector<Probe> answered;
  const auto warm_on = [&](const absl::StatusOr<Probe>& given, Origin origin) {
    for (Probe& probe : ModuleProbes(version, given)) {
      if (WarmOn(probe, origin, runs, version, prober)) answered.push_back(std::move(probe));
    }
  };
  for (const PlainValues& sample : version.config->samples)
    warm_on(SampleProbe(version, sample), Origin::kSample);
  if (!version.config->samples.empty()) return answered;

  for (const Gate& gate : version.config->gates) warm_on(GateProbe(version, gate), Origin::kSample);
  const RecentProbes::ByMethod requests = recent.Get();
  for (const auto& [method, probe] : requests) warm_on(*probe, Origin::kRequest);
  if (!version.config->gates.empty()) return answered;

  WarnOfOtherDTypes(version);
  if (const absl::StatusOr<Probe> example = ExampleProbe(version); example.ok()) {
    warm_on(example, Origin::kSample);
    return answered;
  }

  // After a real request, one run on zeros is enough: it only shows what the outputs are like.
  if (const absl::StatusOr<Probe> zeros = ZerosProbe(version); zeros.ok())
    WarmOn(*zeros, Origin::kZeros, requests.contains(version.config->method) ? 1 : runs, version,
           prober);
  if (!version.zeros_result.ok() && !version.config->declared.inputs.empty())
    version.interface.ForgetExamples();
  return answered;
}

void LearnFrom(const Version& sibling, Version& version) {
  std::shared_ptr<const Processing> own = version.interface.processing();
  version.interface = sibling.interface;
  version.interface.SetProcessing(std::move(own));
  version.has_masks = sibling.has_masks;
  version.is_random = sibling.is_random;
  version.zeros_result = sibling.zeros_result;
}

absl::Status CheckAnswers(const Version& version, const Version* current,
                          const RecentProbes& recent, Prober& prober) {
  // Other failures on zeros are ignored, as zeros may not be valid input.
  if (kDeclaredMismatch.IsOn(version.zeros_result))
    return InvalidArgument(version.zeros_result.message());
  if (current != nullptr) {
    ABSL_RETURN_IF_ERROR(CheckKeepsTasks(version, *current));
  }
  for (size_t i = 0; i < version.config->samples.size(); ++i) {
    const absl::StatusOr<Probe> probe = SampleProbe(version, version.config->samples[i]);
    const absl::Status answered =
        probe.ok() ? Compare(version, current, *probe, true, prober) : probe.status();
    if (!answered.ok()) return Refusal(absl::StrCat("sample ", i + 1, " of its config"), answered);
  }
  if (!version.config->samples.empty()) return absl::OkStatus();
  const bool has_new_code = current == nullptr || current->module != version.module;
  if (const absl::StatusOr<Probe> example = ExampleProbe(version); has_new_code && example.ok()) {
    const absl::Status answered = Compare(version, current, *example, true, prober);
    if (!answered.ok()) return Refusal("the example that it was exported with", answered);
  }
  if (current == nullptr) return absl::OkStatus();
  RecentProbes::ByMethod requests;
  if (!ChangesItsValuesOnPurpose(version, *current)) requests = recent.Get();
  for (const auto& [method, probe] : requests) {
    const absl::Status answered = Compare(version, current, *probe, false, prober);
    if (answered.ok()) continue;
    const absl::Status refusal =
        Refusal(absl::StrCat("a recent request that version ", current->record.number, " answers"),
                answered);
    return kShortOfMemory.IsOn(answered) ? refusal : kFailedOnRecentRequest.AddTo(refusal);
  }
  if (requests.contains(version.config->method)) return absl::OkStatus();
  const absl::StatusOr<Probe> made_up = MadeUpProbe(version);
  absl::Status finite =
      made_up.ok() ? CompareFiniteness(version, *current, *made_up, prober) : absl::OkStatus();
  if (finite.ok()) return finite;
  return Refusal(absl::StrCat("made-up inputs as version ", current->record.number, " does"),
                 finite);
}

}  // namespace torchd
