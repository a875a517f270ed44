// Ties that the config declares, for a module that does not show them.
#pragma once

#include "core/base/status.h"
#include "core/checkpoint/checkpoint.h"
#include "core/checkpoint/fit.h"

namespace torchd {

// Adds each alias in `options.tied` to `spec` as a tied tensor, so that a checkpoint may use it.
absl::StatusOr<StateSpec> WithDeclaredTies(StateSpec spec, const FitOptions& options);

// Renames tensors that were read under an alias to their names in `spec`, the module's own spec.
// Fails if two aliases of a tensor have different values.
absl::Status MergeDeclaredTies(const StateSpec& spec, const FitOptions& options, Contents& fitted);

}  // namespace torchd
