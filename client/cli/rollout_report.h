// Changes, their effects and their spread through a fleet, as text for people.
#pragma once

#include <string>

#include "client/cli/commands.h"
#include "core/base/status.h"
#include "torchd/v1/admin.pb.h"

namespace torchd::cli {

std::string ForPeople(const v1::Change& change, const Invocation& given);
std::string ForPeople(const v1::VersionDiff& diff);
std::string ForPeople(const v1::Event& event);
std::string ForPeople(const v1::GetFleetResponse& fleet);

// How the canary or the shadow is doing, whichever the command is about.
std::string ForPeople(const v1::ListVersionsResponse& reply, const Invocation& given);

// A note that all live members have the change, or an error that names the members without it.
absl::StatusOr<std::string> CheckArrival(const v1::Change& change,
                                         const v1::GetFleetResponse& fleet);

}  // namespace torchd::cli
