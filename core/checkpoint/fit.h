// Decides which of a checkpoint's tensors fills which of a module's. See
// docs/reference/checkpoints.md.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "core/checkpoint/state_spec.h"
#include "core/format/contents.h"

namespace torchd {

// In patterns, '*' matches anything.
struct FitOptions {
  // Patterns for buffers that a checkpoint may lack, and for extra tensors that it may have.
  std::vector<std::string> optional;
  bool allow_non_finite = false;
  // Maps an alias that a checkpoint may use for a tensor to the module's name for it.
  std::map<std::string, std::string> tied;
  // Maps a pattern for the checkpoint's names to the module's name. See Rewrite.
  std::map<std::string, std::string> rename;
  // Patterns for the module's tensors whose first dimension may grow.
  std::vector<std::string> resizable;
  bool allow_narrowing = false;
  // The user vouches that weights never include an adapter that comes with them.
  bool adapter_is_unmerged = false;
  // The nested dict that holds the weights, such as "ema". Ignored for a flat checkpoint
  // that has no names with that prefix.
  std::string key;

  // The remaining options apply to a single checkpoint, and are not part of a config.
  bool key_is_required = false;
  std::vector<std::string> ignore;  // patterns for extra tensors
  bool partial = false;             // any tensor may be missing
};

struct Fit {
  std::string key;                             // the dict that was read; empty for the root
  std::map<std::string, std::string> sources;  // the module's name -> the name in that dict
  std::vector<std::string> notes;              // describes each adjustment that was made
};

// Matches a flat dict to `spec` by names and types alone. The error lists the mismatches.
absl::StatusOr<Fit> PlanFit(const StateSpec& spec, const std::vector<StoredTensor>& entries,
                            const FitOptions& options);

}  // namespace torchd
