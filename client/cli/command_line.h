#pragma once

#include <optional>

#include "client/cli/commands.h"

namespace torchd::cli {

// Returns the exit status if there is nothing to run: it has then printed the help, or the mistake.
std::optional<int> ParseCommandLine(int argc, char** argv, Invocation& given);

}  // namespace torchd::cli
