#include "core/version/probes.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "ATen/ops/arange.h"

#include "core/tensor/convert.h"
#include "core/tensor/errors.h"

namespace torchd {
namespace {

constexpr uint64_t kMaxZeroBytes = uint64_t{1} << 30U;

// Plain numbers in a sample are parsed as I64 or F32 before the module is loaded. Converts them to
// the float dtype that the module was traced with.
void AdoptDType(const ValueSpec* spec, NamedValue& input) {
  at::Tensor* tensor = input.tensor();
  if (tensor == nullptr || spec == nullptr || !spec->example) return;
  if (spec->dtype && *spec->dtype != spec->example->dtype) return;
  const bool plain = tensor->scalar_type() == at::kLong || tensor->scalar_type() == at::kFloat;
  const DType traced = spec->example->dtype;
  if (plain && ClassOf(traced) == DTypeClass::kFloat && BitWidth(traced) >= 16)
    *tensor = tensor->to(ToScalarType(traced));
}

}  // namespace

absl::StatusOr<Probe> SampleProbe(const Version& version, const PlainValues& sample,
                                  std::string method) {
  if (method.empty()) method = version.interface.MethodFor(sample);
  ABSL_ASSIGN_OR_RETURN(const Signature* const found, version.interface.Find(method));
  const Signature& signature = *found;
  ABSL_ASSIGN_OR_RETURN(Values inputs, FromPlain(sample));
  for (NamedValue& input : inputs) {
    const ValueSpec* spec = FindSpec(signature.inputs, input.name);
    AdoptDType(spec, input);
    if (spec != nullptr && input.kind.empty()) input.kind = spec->kind;
  }
  ABSL_RETURN_IF_ERROR(version.interface.Accept(signature, inputs));
  ABSL_ASSIGN_OR_RETURN(PlainValues renamed, ToPlain(inputs));
  return Probe{signature.method, std::move(renamed)};
}

std::vector<Probe> ModuleProbes(const Version& version, const absl::StatusOr<Probe>& probe,
                                size_t max_items) {
  if (!probe.ok()) return {};
  const Task* const task = version.interface.TaskOf(probe->method);
  if (task == nullptr) return {*probe};
  const Values inputs = FromPlain(probe->inputs).value_or(Values());
  const absl::StatusOr<std::unique_ptr<TaskRun>> run = TaskRun::Start(*task, inputs);
  if (!run.ok() || (*run)->output().empty()) return {};
  std::vector<Probe> probes;
  for (size_t i = 0; i < std::min((*run)->size(), max_items); ++i) {
    const Values item = (*run)->Prepare(i, *version.budget).value_or(Values());
    if (auto made = SampleProbe(version, ToPlain(item).value_or(PlainValues())); made.ok())
      probes.push_back(*std::move(made));
  }
  return probes;
}

absl::StatusOr<Probe> ExampleProbe(const Version& version) {
  const Signature& signature = version.interface.signatures()[0];
  Probe probe{signature.method, signature.example};
  if (!probe.inputs.empty() && version.config->declared.inputs.empty() && Takes(version, probe))
    return probe;
  return NotFound("the module has no example");
}

absl::StatusOr<Probe> ZerosProbe(const Version& version) {
  PlainValues zeros;
  for (const ValueSpec& spec : version.interface.signatures()[0].inputs) {
    std::optional<TensorType> type = spec.example;
    if (!type && spec.dtype && spec.shape && !spec.optional) {
      type = TensorType{*spec.dtype, *spec.shape};
      std::ranges::replace(type->shape, -1, 1);
    }
    if (!type) continue;
    ABSL_ASSIGN_OR_RETURN(const uint64_t size, ByteSize(type->dtype, type->shape));
    if (size > kMaxZeroBytes) return ResourceExhausted("the input is too large to try");
    zeros.push_back({spec.name, Array{*type, std::string(size, '\0')}});
  }
  return SampleProbe(version, zeros);
}

absl::StatusOr<Probe> MadeUpProbe(const Version& version) {
  ABSL_ASSIGN_OR_RETURN(Probe probe, ZerosProbe(version));
  return CatchErrors([&]() -> absl::StatusOr<Probe> {
    ABSL_ASSIGN_OR_RETURN(Values inputs, FromPlain(probe.inputs));
    for (NamedValue& input : inputs) {
      const at::Tensor* tensor = input.tensor();
      if (tensor == nullptr) continue;
      if (tensor->is_floating_point()) {
        tensor->view(-1).copy_(at::arange(tensor->numel(), at::kDouble).square_().sin_().abs_());
      } else {
        tensor->fill_(1);
      }
    }
    ABSL_ASSIGN_OR_RETURN(probe.inputs, ToPlain(inputs));
    return probe;
  });
}

bool Takes(const Version& version, const Probe& probe) {
  const absl::StatusOr<const Signature*> signature = version.interface.Find(probe.method);
  const absl::StatusOr<Values> inputs = FromPlain(probe.inputs);
  return signature.ok() && inputs.ok() && version.interface.Check(**signature, *inputs).ok();
}

Finiteness FinitenessOf(const NamedValue& value) {
  if (const at::Tensor* tensor = value.tensor())
    return ScanFiniteness(TypeOf(*tensor)->dtype, BytesOf(*tensor));
  const auto* number = std::get_if<double>(&value.value);
  if (number == nullptr || std::isfinite(*number)) return Finiteness::kFinite;
  return std::isnan(*number) ? Finiteness::kHasNan : Finiteness::kHasInfinity;
}

Finiteness FinitenessOf(const Values& values) {
  Finiteness worst = Finiteness::kFinite;
  for (const NamedValue& value : values) worst = std::max(worst, FinitenessOf(value));
  return worst;
}

}  // namespace torchd
