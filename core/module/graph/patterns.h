// Describes expressions, to find them in a graph. For example, Product(x, Call("sigmoid", {x})).
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "torch/csrc/jit/ir/ir.h"

#include "core/module/graph/nodes.h"
#include "core/tensor/cloner.h"

namespace torchd::patterns {

struct Match {
  std::array<torch::jit::Value*, 5> values{};  // by the number given to Named
  std::vector<torch::jit::Node*> nodes;        // the calls, from the result back; may repeat
};

using Pattern = std::function<bool(torch::jit::Value*, Match&)>;

// A constant number. A trace has one as a tensor with no dimensions.
inline std::optional<double> NumberIn(const torch::jit::Value* value) {
  const c10::IValue constant = ConstantOrNone(value);
  if (constant.isDouble() || constant.isInt()) return constant.toScalar().toDouble();
  if (!constant.isTensor()) return std::nullopt;
  const at::Tensor& tensor = constant.toTensor();
  const at::ScalarType dtype = tensor.scalar_type();
  if (tensor.dim() != 0 || !tensor.has_storage() || IsHollow(tensor.storage()) ||
      (dtype != at::kDouble && dtype != at::kFloat && dtype != at::kLong))
    return std::nullopt;
  return tensor.item<double>();
}

inline bool AnyTensor(torch::jit::Value* value, Match& /*match*/) { return IsTensor(value); }
inline bool AnyNumber(torch::jit::Value* value, Match& /*match*/) {
  return NumberIn(value).has_value();
}

// Every place with this name must be the same value.
inline Pattern Named(size_t name, Pattern pattern = AnyTensor) {
  return [name, pattern = std::move(pattern)](torch::jit::Value* value, Match& match) {
    if (match.values[name] != nullptr) return match.values[name] == value;
    if (!pattern(value, match)) return false;
    match.values[name] = value;
    return true;
  };
}

// As near as F32 can tell.
inline Pattern Number(double expected) {
  return [expected](torch::jit::Value* value, Match& /*match*/) {
    const std::optional<double> number = NumberIn(value);
    return number && std::abs(*number - expected) <= 1e-7 * std::abs(expected);
  };
}

inline Pattern Constant(c10::IValue expected) {
  return [expected = std::move(expected)](torch::jit::Value* value, Match& /*match*/) {
    const std::optional<c10::IValue> constant = torch::jit::toIValue(value);
    return constant && constant->tagKind() == expected.tagKind() && *constant == expected;
  };
}

// The first that matches. There is no going back to a later one if the rest of a pattern fails.
inline Pattern Either(std::vector<Pattern> choices) {
  return [choices = std::move(choices)](torch::jit::Value* value, Match& match) {
    const Match before = match;
    return std::ranges::any_of(choices, [&](const Pattern& choice) {
      match = before;
      return choice(value, match);
    });
  };
}

// The operator of that name, without its namespace, with exactly these arguments.
inline Pattern Call(std::string_view name, std::vector<Pattern> arguments) {
  return [name, arguments = std::move(arguments)](torch::jit::Value* value, Match& match) {
    torch::jit::Node* const node = value->node();
    if (node->kind().toUnqualString() != name ||
        !(node->kind().is_aten() || node->kind().is_prim()) ||
        node->inputs().size() != arguments.size() || node->outputs().size() != 1)
      return false;
    match.nodes.push_back(node);
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (!arguments[i](node->input(i), match)) return false;
    }
    return true;
  };
}

inline Pattern Product(const Pattern& a, const Pattern& b) {
  return Either({Call("mul", {a, b}), Call("mul", {b, a})});
}

inline Pattern Sum(const Pattern& a, const Pattern& b) {
  return Either({Call("add", {a, b, Number(1)}), Call("add", {b, a, Number(1)})});
}

}  // namespace torchd::patterns
