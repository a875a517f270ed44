// The replicas, as text for people.
#pragma once

#include <string>

#include "absl/status/statusor.h"

#include "torchd/v1/admin.pb.h"

namespace torchd::cli {

std::string ForPeople(const v1::GetFleetResponse& fleet);

// A note that all live replicas have the change, or an error that names those that do not.
absl::StatusOr<std::string> CheckArrival(const v1::Change& change,
                                         const v1::GetFleetResponse& fleet);

}  // namespace torchd::cli
