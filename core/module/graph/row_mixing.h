// Internal to core/module/script.
#pragma once

#include <string>

#include "torch/csrc/jit/ir/ir.h"

#include "core/module/graph/aliases.h"

namespace torchd {

// An operator that reduces an input over its rows, such as x.max(), if its result can change
// the answer; empty if there is none. In a batch the number would depend on the other requests.
// Trying batches cannot show that, as it may matter only for rare values. A number that only
// decides whether to raise an error does no harm: a batch that fails is run again one by one.
std::string OperatorThatMixesRows(torch::jit::Graph& graph, const Aliases& aliases);

}  // namespace torchd
