#include "core/loading/gates.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

#include "core/base/text.h"
#include "core/tensor/errors.h"
#include "core/version/answers.h"
#include "core/version/probes.h"

namespace torchd {
namespace {

at::Tensor RealNumbers(const at::Tensor& tensor) {
  if (!tensor.is_complex()) return tensor.to(at::kDouble).flatten();
  return tensor.to(at::kComplexDouble).flatten().view(at::kDouble);
}

// May throw.
absl::Status CompareOutput(const Gate& gate, const Value& got, const Value& expected) {
  const auto differs = [](std::string_view is, std::string_view wanted) {
    return Internal("is ", is, "; expected ", wanted);
  };
  const at::Tensor got_tensor = AsTensor(got);
  const at::Tensor expected_tensor = AsTensor(expected);
  if (!got_tensor.defined() || !expected_tensor.defined()) {
    if (got.index() != expected.index()) return differs(Describe(got), Describe(expected));
    const auto* text = std::get_if<std::string>(&got);
    if (text == nullptr || *text == std::get<std::string>(expected)) return absl::OkStatus();
    return differs(Quote(*text), Quote(std::get<std::string>(expected)));
  }
  const bool both_single = got_tensor.numel() == 1 && expected_tensor.numel() == 1;
  if ((got_tensor.sizes() != expected_tensor.sizes() && !both_single) ||
      got_tensor.is_complex() != expected_tensor.is_complex())
    return differs(Describe(got), Describe(expected));

  const at::Tensor is = RealNumbers(got_tensor);
  const at::Tensor wanted = RealNumbers(expected_tensor);
  const at::Tensor close = is.isclose(wanted, gate.relative_tolerance, gate.tolerance, true);
  const int64_t failing = close.numel() - close.sum().item<int64_t>();
  if (failing == 0) return absl::OkStatus();
  const auto worst =
      is.sub(wanted).abs().nan_to_num(HUGE_VAL).masked_fill(close, -1).argmax().item<int64_t>();
  const auto target = wanted[worst].item<double>();
  return Internal(absl::StrFormat(
      "is off in %d of %d values; at worst, value %d is %.7g and not %.7g, within %g", failing,
      close.numel(), worst, is[worst].item<double>(), target,
      gate.tolerance + (std::isfinite(target) ? gate.relative_tolerance * std::abs(target) : 0)));
}

absl::Status CheckGate(const Version& version, const Gate& gate, Prober& prober) {
  ABSL_ASSIGN_OR_RETURN(const Probe probe, GateProbe(version, gate));
  ABSL_ASSIGN_OR_RETURN(Values outputs, prober.Try(version, probe));
  ABSL_RETURN_IF_ERROR(version.interface.Present(**version.interface.Find(probe.method), outputs));
  ABSL_ASSIGN_OR_RETURN(const Values expected, FromPlain(gate.outputs));
  const std::vector<std::string> names = NamesOf(outputs, &NamedValue::name);
  for (const NamedValue& wanted : expected) {
    auto got = std::ranges::find(outputs, wanted.name, &NamedValue::name);
    // A single value stands for a list of one, as it does in a task's inputs.
    if (got == outputs.end() && std::ranges::count(names, ByIndex(wanted.name, 1)) == 0)
      got = std::ranges::find(outputs, ByIndex(wanted.name, 0), &NamedValue::name);
    if (got == outputs.end())
      return Internal("it gives no output ", Quote(wanted.name), "; it gives: ", QuoteList(names));
    const absl::Status same =
        CatchErrors([&] { return CompareOutput(gate, got->value, wanted.value); });
    if (!same.ok()) return Internal("output ", Quote(wanted.name), " ", same.message());
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckGates(const Version& version, std::span<const Gate> gates, Prober& prober) {
  for (size_t i = 0; i < gates.size(); ++i) {
    const absl::Status passed = CheckGate(version, gates[i], prober);
    if (passed.ok()) continue;
    return FailedPrecondition("the version fails gate ",
                              gates[i].name.empty() ? absl::StrCat(i + 1) : Quote(gates[i].name),
                              ": ", passed.message());
  }
  return absl::OkStatus();
}

}  // namespace torchd
