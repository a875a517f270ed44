// Nodes for what a program does and TorchScript has no operator for. Each function adds one at the
// graph's insertion point. Internal to core/module/program.
#pragma once

#include <cstddef>
#include <span>

#include "torch/csrc/jit/ir/ir.h"

namespace torchd {

// `operation` is from FindNumberOperation. The result has `type`.
torch::jit::Value* InsertArithmetic(torch::jit::Graph& graph, size_t operation,
                                    std::span<torch::jit::Value* const> operands,
                                    const c10::TypePtr& type);

// A number as a tensor that promotes dtypes as Python's numbers do.
torch::jit::Value* InsertNumberAsTensor(torch::jit::Value* number);

// A bool as a Scalar, which TorchScript's types do not allow.
torch::jit::Value* InsertBoolAsScalar(torch::jit::Value* truth);

// Calls an operator that gives nothing and may throw. As a plain node it would be dead code.
void InsertCheck(torch::jit::Graph& graph, const c10::FunctionSchema& check,
                 std::span<torch::jit::Value* const> arguments);

// Turns autocast on or off for the thread. ScriptMethod turns it off again after a failed run.
void InsertAutocast(torch::jit::Graph& graph, c10::DeviceType device, at::ScalarType dtype,
                    bool is_on);

}  // namespace torchd
