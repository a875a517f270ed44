// A version's constant facts: everything that decides its answers.

#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/time/time.h"

#include "core/base/status.h"
#include "core/config/model_config.h"
#include "core/kernels/low_rank.h"
#include "core/module/module.h"
#include "core/store/records.h"
#include "core/tensor/memory_budget.h"
#include "core/tensor/scope.h"
#include "core/version/interface.h"

namespace torchd {

// Loading fills these in, and they never change afterwards. LiveVersion adds what does change: the
// replicas and the counters.
struct Version {
  // Things that an operator should know about the version, though it serves.
  std::vector<std::string> Warnings() const;

  // The memory of the version's weights, whether or not others share it.
  size_t WeightBytes() const;
  void AddTermsTo(Footprint& footprint) const;

  std::string model;
  VersionRecord record;
  std::shared_ptr<const ModelConfig> config;  // a thousand adapters may share it
  Interface interface;
  Padding padding;
  std::string optimization;     // what was done, or why nothing was
  size_t narrow_layers = 0;     // those in a precision below F32
  bool awaits_request = false;  // it can be optimised once there is a request to check that on

  // What the warm-up found.
  bool has_masks = false;     // it gives infinities on purpose, so they are not counted as errors
  bool is_random = false;     // it answered one request in two ways
  absl::Status zeros_result;  // the result of running it on zeros, if that was tried

  // The limits on the version's runs. A time of zero is no limit.
  MemoryBudget* budget = nullptr;
  std::shared_ptr<EscapeAccount> escaped;
  absl::Duration max_run_time;    // for a client's request
  absl::Duration max_check_time;  // for a probe

  // Versions share what follows where they can. Each member must outlive those after it.
  std::shared_ptr<const Module> module;
  std::shared_ptr<Memo> memo;
  std::shared_ptr<const std::vector<std::shared_ptr<const PartFacts>>> facts;  // kept for `memo`
  std::shared_ptr<const Blueprint>
      blueprint;                  // null unless `prepared` came from it, and it is reusable
  absl::Status why_no_blueprint;  // OK unless the module is known to have no optimised form
  std::shared_ptr<const PreparedModule> prepared;

  // An adapter is added beside the packed layers where it can be, and is otherwise worked into
  // them.
  LowRankTerms terms;
  bool has_adapter_in_weights = false;
};

}  // namespace torchd
