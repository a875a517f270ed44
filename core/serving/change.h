// What is asked of a change to a model, and what comes of it.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"

#include "core/checkpoint/diff.h"
#include "core/checkpoint/fit.h"

namespace torchd {

struct ChangeOptions {
  std::string request_id;             // a retry with the same one gets the first answer
  std::optional<int64_t> if_current;  // ABORTED unless this version is current
  std::string message;                // why, for the record
  std::string author;                 // who asked; empty if the daemon did
  bool dry_run = false;               // does everything but commit and publish

  // Asked while the change waits for its turn, during a long check, and after a lost race. One that
  // nobody waits for any more must not run later.
  std::function<bool()> abandoned;
};

struct PushOptions {
  bool automatic = false;  // a trainer's push, which a hold only stages
  bool stage = false;
  std::vector<std::string> labels;
  FitOptions fit;           // its key, ignore, partial and allow_ members count
  int64_t base = 0;         // the weights under a partial push; 0 for the current ones
  std::string description;  // from the checkpoint's folder; see CheckDescription
};

struct VersionDiff {
  int64_t before = 0;
  int64_t after = 0;
  bool module_changed = false;
  std::vector<TextChange> config;
  std::vector<TextChange> metadata;
  WeightsDiff weights;
  std::string weights_problem;  // why they could not be compared
};

struct ChangeResult {
  int64_t version = 0;     // the one that was made, activated or routed
  int64_t previous = 0;    // the one that was current before
  int64_t generation = 0;  // of a manifest that has the change
  bool staged = false;     // made, but not current
  bool replayed = false;
  std::vector<std::string> notes;
  std::optional<VersionDiff> diff;  // a dry run's, from the current version
};

// Whether a change failed for what it brought, so that trying it again is in vain.
inline bool IsRefusal(const absl::Status& status) {
  return absl::IsInvalidArgument(status) || absl::IsFailedPrecondition(status);
}

}  // namespace torchd
