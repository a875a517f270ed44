// Changes and their effects, as text for people.
#pragma once

#include <string>

#include "client/cli/commands.h"
#include "torchd/v1/admin.pb.h"

namespace torchd::cli {

std::string ForPeople(const v1::Change& change, const Invocation& given);
std::string ForPeople(const v1::VersionDiff& diff);
std::string ForPeople(const v1::Event& event);

// How the canary or the shadow is doing, whichever the command is about.
std::string ForPeople(const v1::ListVersionsResponse& reply, const Invocation& given);

}  // namespace torchd::cli
