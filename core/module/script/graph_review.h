// What must be known or changed in a method's code before it is served. Internal to
// core/module/script.
#pragma once

#include <string>

#include "ATen/core/function.h"

#include "core/module/script/state_reads.h"

namespace torchd {

struct GraphFacts {
  bool differentiates = false;  // it calls autograd itself
  bool forks = false;
  // It writes to a tensor that LibTorch's passes may not know to be shared, so none may run.
  bool has_hidden_writes = false;
  // Each of these names an operator, and is empty if there is none.
  std::string fixed_training;  // that the code holds in train mode
  std::string draws;           // that draws random numbers in any mode
  std::string mixes_rows;      // see OperatorThatMixesRows
};

// Also makes each run start with its own copy of any constant that it writes to, each loop ask the
// RunGuard, and each division of integers check its divisor. May throw.
// REQUIRES: the method or hook has not run.
GraphFacts ReviewGraph(torch::jit::Function& method, StateReads& reads);

}  // namespace torchd
