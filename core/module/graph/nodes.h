// Small queries on, and changes to, a TorchScript graph's nodes.
#pragma once

#include <algorithm>
#include <optional>
#include <ranges>
#include <span>
#include <string_view>
#include <vector>

#include "ATen/core/dispatch/Dispatcher.h"
#include "torch/csrc/jit/ir/constants.h"
#include "torch/csrc/jit/ir/ir.h"

namespace torchd {

// All nodes, including those in nested blocks, in pre-order.
inline std::vector<torch::jit::Node*> NodesIn(torch::jit::Block* block) {
  std::vector<torch::jit::Node*> nodes;
  for (torch::jit::Node* node : block->nodes()) {
    nodes.push_back(node);
    for (torch::jit::Block* inner : node->blocks()) {
      const std::vector<torch::jit::Node*> within = NodesIn(inner);
      nodes.insert(nodes.end(), within.begin(), within.end());
    }
  }
  return nodes;
}

// Removes the constants and attributes that nothing reads, and no other dead code.
inline void RemoveUnusedConstants(torch::jit::Graph& graph) {
  const std::vector<torch::jit::Node*> nodes = NodesIn(graph.block());
  for (torch::jit::Node* node : std::views::reverse(nodes)) {
    if ((node->kind() == c10::prim::Constant || node->kind() == c10::prim::GetAttr) &&
        !node->hasUses())
      node->destroy();
  }
}

// Inserts a call before `place`, and returns its result. Arguments that are not values of the graph
// become constants.
inline torch::jit::Value* InsertCall(torch::jit::Node* place, c10::Symbol name,
                                     const std::vector<torch::jit::NamedValue>& arguments) {
  torch::jit::Graph& graph = *place->owningGraph();
  const torch::jit::WithInsertPoint here(place);
  std::vector<torch::jit::Value*> inputs;
  inputs.reserve(arguments.size());
  for (const torch::jit::NamedValue& argument : arguments) inputs.push_back(argument.value(graph));
  return graph.insertNode(graph.create(name, inputs))->copyMetadata(place)->output();
}

inline torch::jit::NamedValue OrNone(torch::jit::Value* value) {
  return value != nullptr ? torch::jit::NamedValue(value) : torch::jit::NamedValue(c10::IValue());
}

inline bool WritesToAnArgument(const torch::jit::Node* node) {
  const c10::FunctionSchema* schema = node->maybeSchema();
  return schema != nullptr && schema->is_mutable();
}

// Nullopt for the interpreter's own operators, such as those on lists.
inline std::optional<c10::OperatorHandle> DispatchedAs(const torch::jit::Node* node) {
  const c10::FunctionSchema* schema = node->maybeSchema();
  if (schema == nullptr) return std::nullopt;
  return c10::Dispatcher::singleton().findSchema(schema->operator_name());
}

inline bool IsPointwise(const torch::jit::Node* node) {
  const std::optional<c10::OperatorHandle> dispatched = DispatchedAs(node);
  return dispatched && dispatched->hasTag(at::Tag::pointwise);
}

inline bool IsOneOf(const torch::jit::Node* node, std::span<const std::string_view> names) {
  return node->kind().is_aten() && std::ranges::count(names, node->kind().toUnqualString()) > 0;
}

inline bool IsTensor(const torch::jit::Value* value) {
  return value->type()->kind() == c10::TypeKind::TensorType;
}

inline bool MayHoldTensors(const c10::TypePtr& type) {
  using enum c10::TypeKind;
  const c10::TypeKind kind = type->kind();
  return kind == TensorType || kind == AnyType || kind == ClassType || kind == InterfaceType ||
         std::ranges::any_of(type->containedTypes(), MayHoldTensors);
}

inline bool HoldsTensors(const torch::jit::Value* value) { return MayHoldTensors(value->type()); }

// Whether `node` can run after `other` has. In a loop, an earlier line can run later.
inline bool MayRunAfter(const torch::jit::Node* node, const torch::jit::Node* other) {
  for (const torch::jit::Node* outer = node; outer != nullptr;
       outer = outer->owningBlock()->owningNode()) {
    if (outer->kind() == c10::prim::Loop && !other->isBefore(outer)) return true;
  }
  return node != other && node->isAfter(other);
}

// None unless the value is a constant.
inline c10::IValue ConstantOrNone(const torch::jit::Value* value) {
  return torch::jit::toIValue(value).value_or(c10::IValue());
}

inline bool IsConstantOne(const torch::jit::Value* value) {
  const c10::IValue constant = ConstantOrNone(value);
  return constant.isInt() && constant.toInt() == 1;
}

// The argument's value if it is a constant, or else None. REQUIRES: the node has a schema.
inline c10::IValue ConstantArgument(const torch::jit::Node* node, std::string_view name) {
  const std::optional<int> index = node->schema().argumentIndexWithName(name);
  return index ? ConstantOrNone(node->input(*index)) : c10::IValue();
}

inline bool IsTrue(const c10::IValue& value) { return value.isBool() && value.toBool(); }

// Whether this is a batch or instance norm fixed in train mode, whose schema hides its writes.
inline bool UpdatesRunningStatistics(const torch::jit::Node* node) {
  const c10::FunctionSchema* schema = node->maybeSchema();
  const std::optional<int> mean =
      schema != nullptr ? schema->argumentIndexWithName("running_mean") : std::nullopt;
  return mean && !node->input(*mean)->mustBeNone() &&
         (schema->name() == "aten::batch_norm_update_stats" ||
          IsTrue(ConstantArgument(node, "training")) ||
          IsTrue(ConstantArgument(node, "use_input_stats")));
}

}  // namespace torchd
