// Analyses and instruments a method's graph before it is served. Internal to core/module/script.
#pragma once

#include <string>

#include "ATen/core/function.h"

#include "core/module/script/state_reads.h"

namespace torchd {

struct GraphFacts {
  bool differentiates = false;  // it calls autograd itself
  bool forks = false;
  // The method writes through an alias that LibTorch's passes cannot see, so none of them may run.
  bool has_hidden_writes = false;
  // Each of these is the name of an operator, or empty if there is none.
  std::string fixed_training;  // is fixed in train mode
  std::string draws;           // draws random numbers in any mode
  std::string mixes_rows;      // see OperatorThatMixesRows
};

// Also rewrites the graph: each run copies any constant that it writes to, each loop polls the
// RunGuard, and each integer division checks its divisor. May throw.
// REQUIRES: the method or hook has not run yet.
GraphFacts ReviewGraph(torch::jit::Function& method, StateReads& reads);

}  // namespace torchd
