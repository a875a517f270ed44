#include "core/loading/forms.h"

#include <numeric>
#include <utility>

#include "torch/csrc/jit/runtime/graph_executor.h"

#include "core/tensor/errors.h"
#include "core/tensor/prefault.h"
#include "core/tensor/run_guard.h"

namespace torchd {

void Expectations::Add(const Version& version, const Probe& probe, Prober& prober) {
  absl::StatusOr<std::vector<Values>> answers = AnswersTo({&probe, 1}, version, prober);
  if (!answers.ok()) return;
  probes.push_back(probe);
  outputs.push_back(std::move(answers->front()));
}

absl::StatusOr<std::vector<Values>> AnswersTo(std::span<const Probe> probes, const Version& version,
                                              Prober& prober) {
  // LibTorch's optimiser can take longer than the rest of a load, and these runs are few.
  const torch::jit::GraphOptimizerEnabledGuard optimizes(false);
  std::vector<Values> answers;
  for (const Probe& probe : probes) {
    std::unique_ptr<Replica> replica;
    ABSL_ASSIGN_OR_RETURN(answers.emplace_back(), prober.Run(version, replica, probe).outputs);
  }
  return answers;
}

// Packing needs some memory besides the result, so the allocations are watched too.
absl::StatusOr<std::shared_ptr<const PreparedModule>> FillWithinBudget(
    const Blueprint& blueprint, WeightReader& weights, const Version& version,
    std::span<const Precision> by_layer) {
  MemoryBudget& budget = *version.budget;
  const std::vector<uint64_t> sizes = blueprint.SizesToAdd(weights, by_layer);
  ABSL_ASSIGN_OR_RETURN(const MemoryBudget::Reservation room,
                        budget.Reserve(std::reduce(sizes.begin(), sizes.end())));
  uint64_t mapped = 0;  // in a lower precision the sizes are too high, and pages would go to waste
  for (const uint64_t size : sizes) mapped += size >= kMappedSize && by_layer.empty() ? size : 0;
  budget.Refresh();
  const RunLimits limits{.max_bytes_in_process = budget.max_tensor_bytes()};
  const RunGuard guard(limits);
  absl::StatusOr<std::unique_ptr<PreparedModule>> optimized;
  RunWithPrefaulting(
      mapped, [&] { optimized = CatchErrors([&] { return blueprint.Fill(weights, by_layer); }); });
  ABSL_RETURN_IF_ERROR(guard.verdict());
  return optimized;
}

}  // namespace torchd
