// Decides which of a checkpoint's tensors fills which of a module's. See docs/checkpoints.md.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "core/checkpoint/state_spec.h"
#include "core/format/safetensors.h"

namespace torchd {

struct FitOptions {
  // Patterns for buffers that a checkpoint may lack, and for extra tensors that it may have.
  std::vector<std::string> optional;
  bool allow_non_finite = false;
  // Other names under which a checkpoint may hold a tensor -> the module's name for it.
  std::map<std::string, std::string> tied;

  bool operator==(const FitOptions&) const = default;
};

struct Fit {
  std::map<std::string, std::string> sources;  // the module's name -> the checkpoint's
  std::vector<std::string> notes;              // each liberty taken, in words
};

// Needs only names and types. A refusal lists the mismatches.
absl::StatusOr<Fit> PlanFit(const StateSpec& spec, const std::vector<SafetensorsEntry>& entries,
                            const FitOptions& options);

}  // namespace torchd
