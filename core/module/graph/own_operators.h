// Puts the operators of core/kernels/operators.h into frozen graphs.
#pragma once

#include "torch/csrc/jit/ir/ir.h"

namespace torchd {

// Replaces ATen's operators, and usual chains of them, with the faster versions. May throw.
void UseOwnOperators(torch::jit::Graph& graph);

// An instance norm is one too, unless it uses running statistics.
bool IsGroupNorm(const torch::jit::Node* node);

// REQUIRES of these two: the graph's operators take any layout.
void UseOwnGroupNorms(torch::jit::Graph& graph);
// Stops `contiguous` and upsampling from taking images out of the layout that convolutions want.
void KeepChannelsLast(torch::jit::Graph& graph);

// Whether KeepChannelsLast made the node.
bool OnlyChangesLayout(const torch::jit::Node* node);

}  // namespace torchd
