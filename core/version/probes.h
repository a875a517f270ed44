// Makes the requests that a version is tried on, and looks at what it answers.
#pragma once

#include "absl/status/statusor.h"

#include "core/format/floats.h"
#include "core/version/recent_probes.h"
#include "core/version/version.h"

namespace torchd {

// From inputs as a client would send them to the default method.
absl::StatusOr<Probe> SampleProbe(const Version& version, const PlainValues& sample);

// Zeros for the default method, of its inputs' example types or else the smallest declared ones.
absl::StatusOr<Probe> ZerosProbe(const Version& version);

// The same with other values. Zeros leave the first layer's weights out, and turn off every mask.
absl::StatusOr<Probe> MadeUpProbe(const Version& version);

// Whether the version's interface accepts the call, whatever a run would make of it.
bool Takes(const Version& version, const Probe& probe);

// REQUIRES: a tensor is dense and on the CPU, as inputs and outputs are.
Finiteness FinitenessOf(const NamedValue& value);
Finiteness FinitenessOf(const Values& values);

}  // namespace torchd
