#pragma once

#include <optional>

#include "client/cli/commands.h"

namespace torchd::cli {

// Returns an exit status if there is nothing to run, after printing the help or the usage error.
std::optional<int> ParseCommandLine(int argc, char** argv, Invocation& given);

}  // namespace torchd::cli
