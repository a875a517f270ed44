// Tries optimised forms of a version's module.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "core/base/status.h"
#include "core/version/prober.h"

namespace torchd {

// Requests, each with what the plain module answers.
struct Expectations {
  // Leaves out a probe that the version fails on.
  void Add(const Version& version, const Probe& probe, Prober& prober);
  // Only the first `count`.
  void Keep(size_t count) {
    probes.resize(count);
    outputs.resize(count);
  }
  bool empty() const { return probes.empty(); }

  std::vector<Probe> probes;
  std::vector<Values> outputs;
};

// The answers of the version's present form.
absl::StatusOr<std::vector<Values>> AnswersTo(std::span<const Probe> probes, const Version& version,
                                              Prober& prober);

// As Blueprint::Fill, within the version's memory budget.
absl::StatusOr<std::shared_ptr<const PreparedModule>> FillWithinBudget(
    const Blueprint& blueprint, WeightReader& weights, const Version& version,
    std::span<const Precision> by_layer = {});

}  // namespace torchd
