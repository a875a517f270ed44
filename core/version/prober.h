#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <utility>

#include "core/base/status.h"
#include "core/version/recent_probes.h"
#include "core/version/run.h"

namespace torchd {

// Runs versions on requests that no client is waiting for. Each run is stopped after the version's
// max_check_time. Not thread-safe.
class Prober {
 public:
  // A run that has taken more than two seconds is also stopped once `is_abandoned` returns true.
  explicit Prober(std::function<bool()> is_abandoned = nullptr)
      : is_abandoned_(std::move(is_abandoned)) {}

  // True once `is_abandoned` has stopped a run. The probes' results are then meaningless.
  bool has_given_up() const { return has_given_up_; }

  // The arguments are those of RunInScope.
  RunResult Run(const Version& version, std::unique_ptr<Replica>& replica, std::string_view method,
                std::span<const Values* const> requests);
  // The probe may be for a task.
  RunResult Run(const Version& version, std::unique_ptr<Replica>& replica, const Probe& probe);

  // Runs the default method as a client's request would. Inputs and outputs have public names.
  absl::StatusOr<Values> Ask(const Version& version, std::unique_ptr<Replica>& replica,
                             Values inputs);

  // Checks the probe's inputs, and runs it on a new replica. The outputs have the module's names.
  absl::StatusOr<Values> Try(const Version& version, const Probe& probe);

 private:
  absl::StatusOr<Values> RunTask(const Version& version, std::unique_ptr<Replica>& replica,
                                 const Task& task, const Values& inputs);

  const std::function<bool()> is_abandoned_;
  bool has_given_up_ = false;
};

}  // namespace torchd
