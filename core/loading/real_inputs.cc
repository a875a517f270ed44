#include "core/loading/real_inputs.h"

#include <algorithm>
#include <string_view>
#include <vector>

#include "core/format/dtype.h"
#include "core/version/probes.h"

namespace torchd {
namespace {

// The texts or images that are taken from each sample or gate for a task.
constexpr size_t kMostItems = 256;
// A history that has fewer different requests is probably of health checks.
constexpr size_t kFewestRequests = 8;

std::vector<std::string_view> BytesOfInputs(const Probe& probe) {
  std::vector<std::string_view> all;
  for (const NamedPlainValue& input : probe.inputs) {
    if (const auto* array = std::get_if<Array>(&input.value)) all.push_back(array->data);
  }
  return all;
}

bool HasDifferentValues(const NamedPlainValue& input) {
  const auto* array = std::get_if<Array>(&input.value);
  if (array == nullptr || array->data.empty()) return false;
  const std::string_view bytes = array->data;
  const size_t size = std::max(1, BitWidth(array->type.dtype) / 8);
  return bytes.substr(size) != bytes.substr(0, bytes.size() - size);
}

// Returns whether it added anything.
bool AddIfTelling(const Version& version, const absl::StatusOr<Probe>& given, Prober& prober,
                  Expectations& real) {
  const size_t before = real.probes.size();
  for (const Probe& probe : ModuleProbes(version, given, kMostItems)) {
    const size_t count = real.probes.size();
    if (std::ranges::none_of(probe.inputs, HasDifferentValues) ||
        std::ranges::count(real.probes, BytesOfInputs(probe), BytesOfInputs) > 0)
      continue;
    real.Add(version, probe, prober);
    if (real.probes.size() > count && FinitenessOf(real.outputs.back()) == Finiteness::kHasNan)
      real.Keep(count);
  }
  return real.probes.size() > before;
}

}  // namespace

Expectations RealInputs(const Version& version, const RecentProbes& recent, Prober& prober) {
  Expectations real;
  for (const PlainValues& sample : version.config->samples)
    AddIfTelling(version, SampleProbe(version, sample), prober, real);
  for (const Gate& gate : version.config->gates)
    AddIfTelling(version, GateProbe(version, gate), prober, real);
  const bool has_samples = !real.empty();
  const std::vector<std::shared_ptr<const Probe>> history = recent.History();
  size_t requests = 0;
  for (const std::shared_ptr<const Probe>& request : history) {
    if (Takes(version, *request) && AddIfTelling(version, *request, prober, real)) ++requests;
  }
  if (!has_samples && requests < std::min(kFewestRequests, history.size())) real.Keep(0);
  return real;
}

}  // namespace torchd
