// Decides which requests can share a batch, and splits a batch's outputs among them.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/base/status.h"
#include "core/version/batch_verdicts.h"
#include "core/version/prober.h"

namespace torchd {

// The first dimension that all the tensors share; 0 if there is none.
int64_t RowsOf(const Values& values);

// Whether the version is known to answer a batch correctly, with no need for a check.
bool HasIndependentRows(const Version& version);

// A request's form: the inputs' names, kinds, dtypes and ranks, and the scalars that can choose a
// path through the model. Batching is checked for each form, because with another rank, for
// example, the first dimension may be features and not rows.
std::string FormOf(const Version& version, const Values& inputs);

// Equal for requests that differ only in their rows and in what can be padded, and whose versions
// have the same `verdicts`.
std::string BatchKey(const Version& version, const BatchVerdicts& verdicts, const std::string& form,
                     const Values& inputs);

// Each request's part of the outputs. Fails unless every output has one row for each row of input.
absl::StatusOr<std::vector<Values>> SplitRows(const Padding& padding, const Values& outputs,
                                              std::span<const Values* const> requests);

// Allows batches of the probe's form if it passes CheckRowsAreIndependent.
// REQUIRES: the caller has claimed `form` in `verdicts`.
void DecideBatching(const Version& version, BatchVerdicts& verdicts,
                    std::unique_ptr<Replica>& replica, const std::string& form, const Probe& probe,
                    Prober& prober);
// The same for each probe whose form has no verdict yet.
void DecideBatching(const Version& version, BatchVerdicts& verdicts, std::span<const Probe> probes,
                    Prober& prober);

// Each stops batching for as long as the version is in memory, and logs a warning.
void StopBatchingForm(const Version& version, BatchVerdicts& verdicts, const std::string& form,
                      const Values& example, std::string_view reason);
void StopBatchingStatefulVersion(const Version& version, BatchVerdicts& verdicts);

}  // namespace torchd
