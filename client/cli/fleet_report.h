// A fleet's members, as text for people.
#pragma once

#include <string>

#include "absl/status/statusor.h"

#include "torchd/v1/admin.pb.h"

namespace torchd::cli {

std::string ForPeople(const v1::GetFleetResponse& fleet);

// A note that all live members have the change, or an error that names the members without it.
absl::StatusOr<std::string> CheckArrival(const v1::Change& change,
                                         const v1::GetFleetResponse& fleet);

}  // namespace torchd::cli
