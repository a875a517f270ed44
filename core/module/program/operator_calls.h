// Turns a program's call of one of PyTorch's operators into a TorchScript node, by the operator's
// schema. Internal to core/module/program.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "torch/csrc/jit/ir/ir.h"

namespace torchd {

// A value, or a list whose members' type is left to the operator's schema.
struct CallArgument {
  torch::jit::Value* value = nullptr;
  std::vector<CallArgument> members;
};

// `target` is like "aten.add.Tensor". An argument's key is its name or its position. Adds the call
// at the graph's insertion point, and returns its results. Throws if there is no such operator, or
// if the arguments do not fit it.
std::vector<torch::jit::Value*> InsertOperatorCall(
    torch::jit::Graph& graph, std::string_view target,
    const std::map<std::string, CallArgument>& arguments);

}  // namespace torchd
