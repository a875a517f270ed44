#include "core/module/graph/fusion.h"

#include <algorithm>
#include <numbers>
#include <string_view>
#include <utility>

#include "absl/base/no_destructor.h"

#include "core/module/graph/aliases.h"
#include "core/module/graph/nodes.h"
#include "core/module/graph/packed_nodes.h"

namespace torchd {
namespace {

namespace aten = c10::aten;
namespace jit = torch::jit;

// No formula has more steps.
constexpr int kLongestFormula = 8;

// Each is in terms of the value named 0.
const std::vector<std::pair<Activation, patterns::Pattern>>& Formulas() {
  using patterns::Call, patterns::Either, patterns::Number, patterns::Pattern, patterns::Product,
      patterns::Sum;
  static const absl::NoDestructor formulas([] {
    const Pattern x = patterns::Named(0);
    const auto gelu = [&](const Pattern& odd) {
      const Pattern doubled = Sum(odd, Number(1));
      return Either({Product(Product(x, Number(0.5)), doubled),
                     Product(x, Product(doubled, Number(0.5))),
                     Product(Product(x, doubled), Number(0.5))});
    };
    const Pattern cubic = Sum(x, Product(Call("pow", {x, Number(3)}), Number(0.044715)));
    const Pattern root = Number(std::numbers::sqrt2 * std::numbers::inv_sqrtpi);
    return std::vector<std::pair<Activation, Pattern>>{
        {Activation::kSilu, Product(x, Call("sigmoid", {x}))},
        {Activation::kQuickGelu,
         Product(x, Call("sigmoid", {Product(x, Number(kQuickGeluFactor))}))},
        {Activation::kGeluTanh, gelu(Call("tanh", {Product(cubic, root)}))},
        {Activation::kGelu, gelu(Call("erf", {Call("div", {x, Number(std::numbers::sqrt2)})}))}};
  }());
  return *formulas;
}

bool MayWrite(const jit::Node* node) {
  return WritesToAnArgument(node) || !TensorsWrittenBy(node).empty();
}

bool ReadsOnlySizes(const jit::Use& use) {
  return use.user->kind() == aten::size || use.user->kind() == aten::dim;
}

// The nodes that read `value`'s elements.
std::vector<jit::Node*> ReadersOf(const jit::Value* value) {
  std::vector<jit::Node*> readers;
  for (const jit::Use& use : value->uses()) {
    if (!ReadsOnlySizes(use)) readers.push_back(use.user);
  }
  return readers;
}

Activation AbsorbFormula(jit::Value* input) {
  const std::vector<jit::Node*> readers = ReadersOf(input);
  jit::Node* result = readers.empty() ? nullptr : readers[0];
  for (int step = 0; step < kLongestFormula && result != nullptr && result->outputs().size() == 1;
       ++step, result = OnlyUser(result)) {
    for (const auto& [activation, formula] : Formulas()) {
      const std::optional<patterns::Match> match = FindExpression(formula, result, {{input}});
      const auto is_part = [&](jit::Node* node) {
        return std::ranges::count(match->nodes, node) > 0;
      };
      if (!match || !std::ranges::all_of(readers, is_part)) continue;
      ReplaceExpression(*match, input);
      return activation;
    }
  }
  return Activation::kNone;
}

}  // namespace

jit::Node* OnlyUser(jit::Node* node) {
  const jit::use_list& uses = node->output()->uses();
  return uses.size() == 1 && uses[0].user->owningBlock() == node->owningBlock() ? uses[0].user
                                                                                : nullptr;
}

void Absorb(jit::Node* user, jit::Node* node) {
  user->output()->replaceAllUsesWith(node->output());
  user->destroy();
}

bool MayWriteBetween(jit::Node* first, jit::Node* last) {
  for (jit::Node* node = first->next(); node != last; node = node->next()) {
    if (MayWrite(node)) return true;
    for (jit::Block* block : node->blocks()) {
      if (std::ranges::any_of(NodesIn(block), MayWrite)) return true;
    }
  }
  return false;
}

std::optional<patterns::Match> FindExpression(const patterns::Pattern& pattern, jit::Node* result,
                                              patterns::Match match) {
  if (result->outputs().size() != 1 || !pattern(result->output(), match)) return std::nullopt;
  const auto is_part = [&](const jit::Use& use) {
    return std::ranges::count(match.nodes, use.user) > 0;
  };
  jit::Node* first = result;
  for (jit::Node* node : match.nodes) {
    if (node->owningBlock() != result->owningBlock() ||
        std::ranges::count(match.values, node->output()) > 0 ||
        (node != result && !std::ranges::all_of(node->output()->uses(), is_part)))
      return std::nullopt;
    if (node->isBefore(first)) first = node;
  }
  return first == result || !MayWriteBetween(first, result) ? std::optional(match) : std::nullopt;
}

void ReplaceExpression(patterns::Match match, jit::Value* value) {
  std::vector<jit::Node*>& nodes = match.nodes;
  nodes[0]->output()->replaceAllUsesWith(value);
  std::ranges::sort(nodes,
                    [](const jit::Node* a, const jit::Node* b) { return a != b && a->isAfter(b); });
  nodes.erase(std::ranges::unique(nodes).begin(), nodes.end());
  for (jit::Node* node : nodes) node->destroy();
}

Activation ActivationOf(const jit::Node* node) {
  using enum Activation;
  if (!node->kind().is_aten() || node->inputs().empty() || !IsTensor(node->inputs()[0]))
    return kNone;
  std::string_view name = node->kind().toUnqualString();
  if (name.ends_with('_')) name.remove_suffix(1);
  if (node->inputs().size() == 1) {
    for (const auto& [known, activation] : {std::pair("relu", kRelu),
                                            {"relu6", kRelu6},
                                            {"hardsigmoid", kHardsigmoid},
                                            {"hardswish", kHardswish},
                                            {"sigmoid", kSigmoid},
                                            {"silu", kSilu},
                                            {"tanh", kTanh}}) {
      if (name == known) return activation;
    }
  } else if (name == "gelu" && node->inputs().size() == 2) {
    if (ConstantOrNone(node->input(1)) == c10::IValue("none")) return kGelu;
    if (ConstantOrNone(node->input(1)) == c10::IValue("tanh")) return kGeluTanh;
  } else if (name == "hardtanh" && node->inputs().size() == 3) {
    if (patterns::NumberIn(node->input(1)) == 0 && patterns::NumberIn(node->input(2)) == 6)
      return kRelu6;
  }
  return kNone;
}

Activation AbsorbActivation(jit::Node* node) {
  const std::vector<jit::Node*> readers = ReadersOf(node->output());
  if (readers.size() != 1) return AbsorbFormula(node->output());
  jit::Node* const user = readers[0];
  if (user->owningBlock() != node->owningBlock()) return Activation::kNone;
  if ((user->kind() == aten::view || user->kind() == aten::reshape) &&
      user->input(0) == node->output() && user->input(1)->type() != c10::IntType::get())
    return AbsorbActivation(user);
  const Activation activation = ActivationOf(user);
  if (activation != Activation::kNone) Absorb(user, node);
  return activation;
}

jit::Value* AbsorbSum(jit::Node* node, Epilogue& epilogue) {
  jit::Node* const user = OnlyUser(node);
  if (user == nullptr || (user->kind() != aten::add && user->kind() != aten::add_) ||
      user->inputs().size() != 3 || !IsConstantOne(user->input(2)))
    return nullptr;
  const bool is_first = user->input(0) == node->output();
  const bool in_place = user->kind() == aten::add_;
  jit::Value* const residual = user->input(is_first ? 1 : 0);
  if (!IsTensor(residual) || !residual->node()->isBefore(node) || MayWriteBetween(node, user))
    return nullptr;
  // Fusing drops the in-place write to the residual, so nothing else may use the residual.
  if (in_place && !is_first &&
      (!IsPackedLayer(residual->node()) || OnlyUser(residual->node()) != user))
    return nullptr;
  using Operand = const at::Tensor&;
  if (in_place && is_first)
    epilogue.sum = [](Operand out, Operand other) { return out.add_(other); };
  if (in_place && !is_first)
    epilogue.sum = [](Operand out, Operand other) { return other.add_(out); };
  if (!in_place && !is_first)
    epilogue.sum = [](Operand out, Operand other) { return other.add(out); };
  Absorb(user, node);
  return residual;
}

}  // namespace torchd
