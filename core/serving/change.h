// A change to a model: what is asked for, how it is planned, and what comes of it.

#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/time/time.h"

#include "core/base/status.h"
#include "core/loading/version_files.h"
#include "core/serving/model_status.h"
#include "core/serving/version_diff.h"

namespace torchd {

// What a change wants to be true afterwards. A planner edits `manifest`, and may add a draft.
struct Plan {
  // Fails, with the reason, unless the model is loaded and has a current version.
  absl::Status RequireVersions() const {
    return manifest.loaded && manifest.current() != 0 ? absl::OkStatus() : serving->WhyNotServing();
  }

  // REQUIRES: `draft` is set.
  Drafter drafter() { return {files, manifest, *draft}; }

  const VersionFiles& files;
  const std::shared_ptr<const ModelStatus> serving;  // what this daemon serves until the change
  const Manifest base;                               // the manifest before the change

  Manifest manifest;
  std::optional<Draft> draft;      // the version that the change makes
  StagedBlobs blobs;               // to store besides the draft's
  std::optional<int64_t> subject;  // the version to report, if not the new or the current one
  std::string reason;              // for the event, if no person asked for the change
  std::vector<std::string> notes;  // for the caller
  bool is_rollback = false;        // no version is checked, and no trial starts
  bool reconfigures = false;       // `draft` is no new version, but a stored one with a new config
  bool sets_problem = false;       // the outcome becomes the model's `problem`
};

struct Change {
  std::string_view action;  // names the change in events
  // Called with the stored manifest, and again if another change is committed first.
  std::function<absl::Status(Plan&)> plan;
  bool is_swap = true;     // whether the swap metrics count it
  bool is_urgent = false;  // a way back, which does not wait for a change that hangs
  // A retry with the same request id must repeat both.
  std::string upload;  // the digest of the files that came with the change
  std::string arguments;
};

struct ChangeOptions {
  std::string request_id;             // a retry with the same id gets the first result
  std::optional<int64_t> if_current;  // ABORTED unless this version is current
  std::string message;                // why the change is made, for the history
  std::string author;                 // who asked; empty if the daemon did
  bool dry_run = false;               // does everything but commit and publish
  // Whether the caller has stopped waiting, in which case the change must not happen later. Asked
  // while the change waits for its turn, during a long probe, and before trying again.
  std::function<bool()> abandoned;
};

struct ChangeResult {
  int64_t version = 0;     // the version that was made, activated or routed
  int64_t previous = 0;    // the version that was current before
  int64_t generation = 0;  // of a manifest that has the change
  bool staged = false;     // the version was made, but is not current
  bool replayed = false;   // this was a retry, and changed nothing
  std::vector<std::string> notes;
  std::optional<VersionDiff> diff;  // in a dry run, the difference from the current version
};

// Whether a change failed because of its own content, so that trying it again cannot help.
inline bool IsRefusal(const absl::Status& status) {
  return absl::IsInvalidArgument(status) || absl::IsFailedPrecondition(status);
}

}  // namespace torchd
