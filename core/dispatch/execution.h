#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "core/dispatch/call.h"
#include "core/dispatch/idle_cores.h"
#include "core/dispatch/live_version.h"
#include "core/version/run.h"

namespace torchd {

// One worker's turn: runs the calls that the scheduler gave it, and finishes each of them.
class Execution {
 public:
  // REQUIRES: `jobs` are PredictCalls, not empty, and can share a batch.
  Execution(std::span<Job* const> jobs, size_t worker, IdleCores& idle_cores);

  void Run();

  const LiveVersion& live() const { return *live_; }
  absl::Time started() const { return started_; }

 private:
  // Runs the model once, and counts the run. `requests` are the inputs of `calls`.
  RunResult RunModel(std::span<PredictCall* const> calls, std::span<const Values* const> requests);

  // Fails if the run has exceeded max_run_time, or its model has been unloaded.
  absl::Status CheckRunTime(absl::Time start, bool is_stream) const;

  // Returns false, with no call finished, if the calls must run one by one.
  bool RunTogether();
  void RunAlone(PredictCall& call);
  void Answer(PredictCall& call, Values outputs);

  // `outputs` is null if the run failed.
  void Count(const PredictCall& call, const Values* outputs) const;

  IdleCores& idle_cores_;
  std::vector<PredictCall*> calls_;
  // The first call's version. Any other has the same config, replicas and batch verdicts.
  const std::shared_ptr<LiveVersion> live_;
  std::unique_ptr<Replica>& replica_;
  Traffic& traffic_;
  ModelObserver& observer_;
  const absl::Time started_;
  // The call continues a stream, so a fresh replica might answer it differently.
  bool has_state_ = false;
  // Of a call that runs alone; null unless they were copied before the run.
  std::shared_ptr<const Probe> inputs_as_they_came_;
};

}  // namespace torchd
