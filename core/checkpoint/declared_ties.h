// Ties that the config declares, for a module that does not show them.
#pragma once

#include "absl/status/statusor.h"

#include "core/checkpoint/checkpoint.h"
#include "core/checkpoint/fit.h"

namespace torchd {

// `spec` with each other name as a tied tensor of its own, to fit and read a checkpoint by.
absl::StatusOr<StateSpec> WithDeclaredTies(StateSpec spec, const FitOptions& options);

// Moves what was read under any of a tensor's names to those in `spec`, the module's own. Fails if
// two differ.
absl::Status MergeDeclaredTies(const StateSpec& spec, const FitOptions& options,
                               StateDict& weights);

}  // namespace torchd
