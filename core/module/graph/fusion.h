// Merges a node with the nodes around it. REQUIRES of all: the graph is frozen.
#pragma once

#include <optional>

#include "torch/csrc/jit/ir/ir.h"

#include "core/kernels/layer.h"
#include "core/module/graph/patterns.h"

namespace torchd {

// The only user of `node`'s output, provided that it always runs when `node` does; otherwise null.
torch::jit::Node* OnlyUser(torch::jit::Node* node);

// Makes `node`'s output stand for `user`'s, and destroys `user`.
void Absorb(torch::jit::Node* user, torch::jit::Node* node);

// REQUIRES: they are in one block, in this order.
bool MayWriteBetween(torch::jit::Node* first, torch::jit::Node* last);

// The match, if `result`'s output is that expression, nothing else uses a part of it, and no tensor
// is written while it is worked out. `match` may have values that are already named.
std::optional<patterns::Match> FindExpression(const patterns::Pattern& pattern,
                                              torch::jit::Node* result, patterns::Match match = {});

// Makes `value` stand for the expression, and destroys the expression's nodes.
void ReplaceExpression(patterns::Match match, torch::jit::Value* value);

// The activation that `node` applies to its first input, in place or not; kNone if it is none.
Activation ActivationOf(const torch::jit::Node* node);

// Removes the activation that alone uses the new tensor that `node` gives, and returns it. It may
// be written as a formula, as in GPT-2 and CLIP.
Activation AbsorbActivation(torch::jit::Node* node);

// Removes a sum that alone uses `node`'s output, and returns the other operand, or null.
torch::jit::Value* AbsorbSum(torch::jit::Node* node, Epilogue& epilogue);

}  // namespace torchd
