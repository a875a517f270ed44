#include "core/serving/warm_up.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

#include "core/format/floats.h"
#include "core/format/text.h"
#include "core/serving/batching.h"
#include "core/serving/run.h"
#include "core/tensor/convert.h"

namespace torchd {
namespace {

// TorchScript profiles a method's first run and optimises it for the second.
constexpr int kRunsOfNewCode = 3;

absl::StatusOr<Probe> SampleProbe(const Version& version, const PlainValues& sample) {
  const Signature& signature = version.interface.signatures()[0];
  ABSL_ASSIGN_OR_RETURN(Values inputs, FromPlain(sample));
  ABSL_RETURN_IF_ERROR(version.interface.Accept(signature, inputs));
  ABSL_ASSIGN_OR_RETURN(PlainValues renamed, ToPlain(inputs));
  return Probe{signature.method, std::move(renamed)};
}

absl::StatusOr<Probe> ZerosProbe(const Version& version) {
  PlainValues zeros;
  for (const ValueSpec& spec : version.interface.signatures()[0].inputs) {
    if (!spec.example) continue;
    ABSL_ASSIGN_OR_RETURN(const uint64_t size, ByteSize(spec.example->dtype, spec.example->shape));
    zeros.push_back({spec.name, Array{*spec.example, std::string(size, '\0')}});
  }
  return SampleProbe(version, zeros);
}

bool HasNan(const NamedValue& value) {
  const at::Tensor* tensor = value.tensor();
  return tensor != nullptr &&
         ScanFiniteness(TypeOf(*tensor)->dtype, BytesOf(*tensor)) == Finiteness::kHasNan;
}

absl::StatusOr<Values> Try(const Version& version, const Probe& probe) {
  const auto& signatures = version.interface.signatures();
  const auto signature = std::ranges::find(signatures, probe.method, &Signature::method);
  if (signature == signatures.end())
    return absl::NotFoundError(absl::StrCat("it has no method ", Quote(probe.method)));
  std::unique_ptr<Replica> replica;
  absl::StatusOr<Values> outputs = RunProbe(version, replica, probe).outputs;
  if (outputs.ok()) return outputs;
  ABSL_ASSIGN_OR_RETURN(const Values inputs, FromPlain(probe.inputs));
  return version.interface.Explain(outputs.status(), *signature, inputs, nullptr);
}

// A sample must be answered, with whatever outputs; a real request only as well as `current` does.
absl::Status Compare(const Version& version, const Version* current, const Probe& probe,
                     bool is_sample) {
  const absl::StatusOr<Values> outputs = Try(version, probe);
  if (is_sample && !outputs.ok()) return outputs.status();
  const bool check_nan = !version.config.checkpoint.allow_non_finite;
  const bool suspect = !outputs.ok() || (check_nan && std::ranges::any_of(*outputs, HasNan));
  if (current == nullptr || (!suspect && (is_sample || current->module == version.module)))
    return absl::OkStatus();

  const absl::StatusOr<Values> before = Try(*current, probe);
  if (!before.ok()) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(outputs.status());
  for (const NamedValue& old : *before) {
    const auto now = std::ranges::find(*outputs, old.name, &NamedValue::name);
    if (now == outputs->end()) {
      if (!is_sample)
        return absl::InternalError(absl::StrCat("it gives no output ", Quote(old.name)));
    } else if (check_nan && HasNan(*now) && !HasNan(old)) {
      return absl::InternalError(absl::StrCat("its output ", Quote(old.name), " has NaN"));
    }
  }
  return absl::OkStatus();
}

absl::Status Refusal(std::string_view what, const absl::Status& failure) {
  return absl::FailedPreconditionError(
      absl::StrCat("the version cannot answer ", what, ": ", failure.message()));
}

}  // namespace

void WarmUp(Version& version, const Version* current) {
  std::vector<absl::StatusOr<Probe>> probes;
  for (const PlainValues& sample : version.config.samples)
    probes.push_back(SampleProbe(version, sample));
  const std::shared_ptr<const Probe> recent = version.traffic->recent.Get();
  const bool made_up = probes.empty() && recent == nullptr;
  if (probes.empty()) probes.push_back(made_up ? ZerosProbe(version) : *recent);

  const bool new_code = current == nullptr || current->module != version.module;
  std::unique_ptr<Replica> replica;
  for (const absl::StatusOr<Probe>& probe : probes) {
    if (!probe.ok()) continue;
    RunResult result = RunProbe(version, replica, *probe);
    for (int run = 1; new_code && run < kRunsOfNewCode && result.outputs.ok(); ++run) {
      result = RunProbe(version, replica, *probe);
    }
    if (!result.outputs.ok()) continue;
    version.interface.Learn(probe->method, probe->inputs, *result.outputs);
    // Zeros are too alike to show whether a batch's rows affect each other.
    if (version.batching == Batching::kUnchecked && !made_up &&
        probe->method == version.config.method &&
        RowsOf(FromPlain(probe->inputs).value_or(Values())) > 0) {
      DecideBatching(version, replica, *probe);
    }
  }
}

absl::Status CheckAnswers(const Version& version, const Version* current) {
  for (size_t i = 0; i < version.config.samples.size(); ++i) {
    const absl::StatusOr<Probe> probe = SampleProbe(version, version.config.samples[i]);
    const absl::Status answered =
        probe.ok() ? Compare(version, current, *probe, true) : probe.status();
    if (!answered.ok()) return Refusal(absl::StrCat("sample ", i + 1, " of its config"), answered);
  }
  const std::shared_ptr<const Probe> recent = version.traffic->recent.Get();
  if (!version.config.samples.empty() || recent == nullptr || current == nullptr)
    return absl::OkStatus();
  const absl::Status answered = Compare(version, current, *recent, false);
  if (answered.ok()) return answered;
  return Refusal(absl::StrCat("a recent request that version ", current->record.number, " answers"),
                 answered);
}

}  // namespace torchd
