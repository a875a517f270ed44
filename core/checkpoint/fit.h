// Decides which of a checkpoint's tensors fills which of a module's. See docs/checkpoints.md.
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
  // Other names under which a checkpoint may hold a tensor -> the module's name for it.
  std::map<std::string, std::string> tied;
  // A pattern for the checkpoint's names -> the module's name, with a '*' for each '*'.
  std::map<std::string, std::string> rename;
  // Patterns for the module's tensors whose first dimension may grow.
  std::vector<std::string> resizable;
  bool allow_narrowing = false;
  // The nested dict that holds the weights, such as "ema". A file that nests nothing needs none.
  std::string key;

  // These are for one checkpoint, and no part of a config.
  bool key_is_required = false;
  std::vector<std::string> ignore;  // patterns for extra tensors
  bool partial = false;             // any tensor may be missing
};

struct Fit {
  std::string key;                             // the dict that was read; empty for the root
  std::map<std::string, std::string> sources;  // the module's name -> the name in that dict
  std::vector<std::string> notes;              // each liberty taken, in words
};

// Fits one flat dict, and needs only names and types. A refusal lists the mismatches.
absl::StatusOr<Fit> PlanFit(const StateSpec& spec, const std::vector<StoredTensor>& entries,
                            const FitOptions& options);

}  // namespace torchd
