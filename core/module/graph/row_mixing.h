#pragma once

#include <string>

#include "torch/csrc/jit/ir/ir.h"

#include "core/module/graph/aliases.h"

namespace torchd {

// Names an operator that reduces over an input's rows, such as x.max(), and can affect the answer;
// empty if there is none. In a batch, its result would depend on other requests. Test batches could
// miss this, as it may matter only for rare values. A result that only decides whether to raise an
// error is harmless, because a failed batch is rerun one request at a time.
std::string OperatorThatMixesRows(torch::jit::Graph& graph, const Aliases& aliases);

}  // namespace torchd
