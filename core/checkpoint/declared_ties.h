// Ties that the config declares, for a module that has kept only one of a tensor's names.
#pragma once

#include "absl/status/statusor.h"

#include "core/checkpoint/checkpoint.h"
#include "core/checkpoint/fit.h"

namespace torchd {

// `spec` with each other name as a tied tensor of its own, to fit and read a checkpoint by.
absl::StatusOr<StateSpec> WithDeclaredTies(StateSpec spec, const FitOptions& options);

// Moves what was read under the other names to the module's. Fails if the two differ.
absl::Status MergeDeclaredTies(const FitOptions& options, StateDict& weights);

}  // namespace torchd
