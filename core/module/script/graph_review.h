// What must be known or changed in a method's code before it is served. Internal to
// core/module/script.
#pragma once

#include <string>

#include "ATen/core/function.h"

namespace torchd {

struct GraphFacts {
  bool differentiates = false;  // it calls autograd itself
  std::string fixed_training;   // an operator that the code holds in train mode; empty if none
  std::string draws;            // an operator that draws random numbers in any mode
};

// Also makes each run start with its own copy of any constant that it writes to, and each loop ask
// the RunGuard. May throw.
// REQUIRES: the method or hook has not run.
GraphFacts ReviewGraph(torch::jit::Function& method);

}  // namespace torchd
