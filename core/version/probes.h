// Makes the requests that a version is tried on, and looks at what it answers.
#pragma once

#include "core/base/status.h"
#include "core/format/floats.h"
#include "core/version/recent_probes.h"
#include "core/version/version.h"

namespace torchd {

// From inputs as a client would send them, with `method` as in its request.
absl::StatusOr<Probe> SampleProbe(const Version& version, const PlainValues& sample,
                                  std::string method = "");
inline absl::StatusOr<Probe> GateProbe(const Version& version, const Gate& gate) {
  return SampleProbe(version, gate.inputs, gate.method);
}

// The requests that the module gets for a probe: for a task, those of its first items, and
// otherwise the probe itself. Empty if the probe is an error.
std::vector<Probe> ModuleProbes(const Version& version, const absl::StatusOr<Probe>& probe,
                                size_t max_items = kItemsInProbe);

// The example in the module's own file. Fails if there is none, or if the config rules it out.
absl::StatusOr<Probe> ExampleProbe(const Version& version);

// Zeros for the default method. Each input has its example's type, or else its smallest declared
// shape.
absl::StatusOr<Probe> ZerosProbe(const Version& version);

// Like ZerosProbe, with non-zero values. Zeros would not exercise the first layer's weights, and
// would turn off every mask.
absl::StatusOr<Probe> MadeUpProbe(const Version& version);

// Whether the version's interface accepts the probe. Does not run it.
bool Takes(const Version& version, const Probe& probe);

// REQUIRES: a tensor is dense and on the CPU, as inputs and outputs are.
Finiteness FinitenessOf(const NamedValue& value);
Finiteness FinitenessOf(const Values& values);

}  // namespace torchd
