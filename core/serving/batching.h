// Which requests can run as one, and how their answers come apart again.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "core/serving/version.h"

namespace torchd {

// The first dimension that all the tensors share; 0 if there is none.
int64_t RowsOf(const Values& values);

// Equal for requests to one version that differ only in their rows.
std::string BatchKey(const Version& version, const Values& inputs);

// Each request's rows of the outputs, as views. Fails unless every output has one row for each row
// of input.
absl::StatusOr<std::vector<Values>> SplitRows(const Values& outputs, std::span<const int64_t> rows);

// Turns batching on if the probe and a variation of it get the same answers together as apart, and
// off if they do not. A first dimension that merely happens to be the batch's size cannot pass
// this.
void DecideBatching(Version& version, std::unique_ptr<Replica>& replica, const Probe& probe);

// For good, with a warning in the log.
void StopBatching(Version& version, std::string_view reason);

}  // namespace torchd
