#pragma once

#include <optional>

#include "server/daemon.h"
#include "server/logging.h"

namespace torchd {

struct CommandLine {
  DaemonOptions daemon;
  LogOptions log;
  bool check = false;
};

// Returns the exit status if there is nothing to run: it has then printed the help, or the mistake.
std::optional<int> ParseCommandLine(int argc, char** argv, CommandLine& given);

}  // namespace torchd
