// Serves a manifest that is stored already: a swap without the commit.

#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/clock_interface.h"
#include "absl/time/time.h"

#include "core/base/status.h"
#include "core/serving/change.h"
#include "core/serving/model_parts.h"
#include "core/serving/turn.h"

namespace torchd {

// The part of a Committer that runs at start-up, and after other members of a fleet have committed.
// REQUIRES: the caller of each method holds `turn`. Loading yields the turn.
class Restorer {
 public:
  // `check_expiry` is called when the versions that now serve may include an expired one.
  Restorer(const ModelParts& parts, Turn& turn, std::function<void()> check_expiry);

  // As the Committer's methods of the same names.
  absl::Status Restore();
  absl::Status CatchUp();
  bool Repair(const VersionParts& parts);
  void OptimizeLate();

  // Serves `stored`, which was just read. With `is_urgent`, skips any long warm-up.
  absl::Status CatchUpTo(const Manifest& stored, bool is_urgent);

  // Whether Restore has a result.
  bool has_run() const { return restored_.has_value(); }
  // Says that a change has published what the store has, so there is nothing left to restore.
  void NoteInStep() { restored_ = absl::OkStatus(); }

  ModelStatus StatusOf(const Manifest& manifest, Residents residents) const;
  void PublishProblem(const absl::Status& problem);

 private:
  absl::StatusOr<ModelStatus> LoadStored(const Manifest& stored, bool is_urgent);
  void PublishLag(int64_t generation, const absl::Status& failure);

  const std::string& model() const { return parts_.files.model(); }

  const ModelParts parts_;
  Turn& turn_;
  const std::function<void()> check_expiry_;
  Store& store_;
  const bool is_shared_;
  std::optional<absl::Status> restored_;
};

}  // namespace torchd
