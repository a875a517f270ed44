// Which requests can run as one, and how their answers come apart again.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "core/version/version.h"

namespace torchd {

// The first dimension that all the tensors share; 0 if there is none.
int64_t RowsOf(const Values& values);

// The inputs' names, kinds, dtypes and ranks, and the scalars that can choose a path through the
// model. With another rank, say, the first dimension may be features and not rows.
std::string FormOf(const Version& version, const Values& inputs);

// Equal for requests to one version that differ only in their rows, and in what can be padded.
std::string BatchKey(const Version& version, const std::string& form, const Values& inputs);

// Each request's part of the outputs. Fails unless every output has one row for each row of input.
absl::StatusOr<std::vector<Values>> SplitRows(const Padding& padding, const Values& outputs,
                                              std::span<const Values* const> requests);

// Allows batches of the probe's form if it passes CheckRowsAreIndependent.
// REQUIRES: the caller has claimed `form` in the version's verdicts.
void DecideBatching(Version& version, std::unique_ptr<Replica>& replica, const std::string& form,
                    const Probe& probe);

// These are for good, and log a warning.
void StopBatchingForm(Version& version, const std::string& form, const Values& example,
                      std::string_view reason);
void StopBatchingStatefulVersion(Version& version);

}  // namespace torchd
