#include "core/module/script/graph_review.h"

#include <algorithm>
#include <array>
#include <memory>
#include <string_view>
#include <vector>

#include "torch/csrc/jit/api/function_impl.h"
#include "torch/csrc/jit/ir/constants.h"
#include "torch/csrc/jit/passes/inliner.h"
#include "torch/csrc/jit/runtime/custom_operator.h"

#include "core/module/graph/aliases.h"
#include "core/module/graph/nodes.h"
#include "core/module/graph/row_mixing.h"
#include "core/tensor/operator_checks.h"
#include "core/tensor/run_guard.h"

namespace torchd {
namespace {

namespace jit = torch::jit;

std::vector<jit::Value*> TensorConstants(jit::Graph& graph) {
  std::vector<jit::Value*> constants;
  for (jit::Node* node : NodesIn(graph.block())) {
    if (node->kind() == c10::prim::Constant && node->hasAttribute(c10::attr::value) &&
        node->kindOf(c10::attr::value) == jit::AttributeKind::t) {
      constants.push_back(node->output());
    }
  }
  return constants;
}

// Tracing turns a tensor attribute that is not a buffer into a constant, which all replicas share.
// If the method writes to such a constant, each run must start with a copy.
void CopyWrittenConstants(const std::shared_ptr<jit::Graph>& graph, jit::Graph& inlined,
                          const Aliases& aliases) {
  std::vector<jit::Value*> constants = TensorConstants(inlined);
  const auto tensor_of = [](jit::Value* constant) { return constant->node()->t(c10::attr::value); };
  std::vector<at::Tensor> written;

  for (jit::Value* constant : constants) {
    if (aliases.IsWritten(constant)) written.push_back(tensor_of(constant));
  }
  if (written.empty()) return;

  jit::Inline(*graph);
  for (const at::Tensor& tensor : written) {
    constants = TensorConstants(*graph);
    const jit::WithInsertPoint at_start(graph->nodes().front());
    jit::Value* copy = graph->insert(c10::aten::clone, {graph->insertConstant(tensor)});
    for (jit::Value* constant : constants) {
      if (tensor_of(constant).is_same(tensor)) constant->replaceAllUsesWith(copy);
    }
  }
}

// Its conservative alias analysis counts as a side effect, so no pass removes or moves it.
c10::Symbol PollSymbol() {
  static const jit::RegisterOperators poll({jit::Operator(
      "torchd::poll() -> ()", [](jit::Stack& /*stack*/) { RunGuard::Poll(); },
      c10::AliasAnalysisKind::CONSERVATIVE)});
  return c10::Symbol::fromQualString("torchd::poll");
}

bool IsLoop(const jit::Node* node) { return node->kind() == c10::prim::Loop; }

// The check returns the divisor, so that no pass can move the division before it.
c10::Symbol DivisorSymbol() {
  const auto check = [](jit::Stack& stack) {
    const bool is_gcd = jit::pop(stack).toBool();
    c10::IValue divisor = jit::pop(stack);
    const c10::IValue dividend = jit::pop(stack);
    if (is_gcd) {
      for (const c10::IValue& each : {dividend, divisor}) CheckDivision(each.toInt(), -1);
    } else if (dividend.isInt() && divisor.isInt()) {
      CheckDivision(dividend.toInt(), divisor.toInt());
    }
    stack.push_back(std::move(divisor));
  };
  static const jit::RegisterOperators divisor(
      {jit::Operator("torchd::divisor(Scalar a, Scalar b, bool is_gcd) -> Scalar", check,
                     c10::AliasAnalysisKind::FROM_SCHEMA)});
  return c10::Symbol::fromQualString("torchd::divisor");
}

// The interpreter divides integers by itself, without the dispatcher and its checks.
bool DividesNumbers(const jit::Node* node) {
  static constexpr auto kDivisions = std::to_array<std::string_view>(
      {"remainder", "floordiv", "divmod", "gcd", "__round_to_zero_floordiv"});
  const auto may_be_int = [](const jit::Value* value) {
    return value->type()->kind() == c10::TypeKind::IntType ||
           value->type()->kind() == c10::TypeKind::NumberType;
  };
  if (!IsOneOf(node, kDivisions) || node->inputs().size() != 2 ||
      !std::ranges::all_of(node->inputs(), may_be_int))
    return false;
  const c10::IValue divisor = ConstantOrNone(node->input(1));
  return !divisor.isInt() || divisor.toInt() <= 0;
}

void AddRunTimeChecks(jit::Graph& graph) {
  jit::Inline(graph);
  for (jit::Node* node : NodesIn(graph.block())) {
    // Allocations poll the RunGuard too, but a loop may allocate nothing.
    if (IsLoop(node)) node->blocks()[0]->prependNode(graph.create(PollSymbol(), 0));
    if (!DividesNumbers(node)) continue;
    const jit::WithInsertPoint here(node);
    jit::Value* const is_gcd = graph.insertConstant(node->kind() == c10::aten::gcd);
    jit::Node* const check =
        graph.insertNode(graph.create(DivisorSymbol(), {node->input(0), node->input(1), is_gcd}));
    check->copyMetadata(node);
    node->replaceInput(1, check->output()->setType(node->input(1)->type()));
  }
}

bool DependsOnMode(jit::Value* value, int depth = 4) {
  jit::Node* node = value->node();
  if (node->kind() == c10::prim::GetAttr) return node->s(c10::attr::name) == "training";
  return depth > 0 && std::ranges::any_of(node->inputs(), [&](jit::Value* input) {
           return DependsOnMode(input, depth - 1);
         });
}

bool RunsInOneModeOnly(jit::Node* node) {
  jit::Node* owner = node->owningBlock()->owningNode();
  return owner != nullptr && ((owner->kind() == c10::prim::If && DependsOnMode(owner->input())) ||
                              RunsInOneModeOnly(owner));
}

bool AlwaysRuns(jit::Node* node) { return node->owningBlock()->owningNode() == nullptr; }

// Tracing records `training` as a constant.
bool IsFixedInTrainMode(jit::Node* node, const c10::FunctionSchema& schema) {
  const auto constant = [&](std::string_view name) { return ConstantArgument(node, name); };
  if (const c10::IValue rate = constant("dropout_p"); rate.isDouble()) return rate.toDouble() > 0;
  // A norm that keeps no statistics uses the batch's in eval mode too.
  if (schema.argumentIndexWithName("running_mean")) return UpdatesRunningStatistics(node);
  if (schema.overload_name() == "no_stats") return false;
  if (!IsTrue(constant("train")) && !IsTrue(constant("training"))) return false;
  // A recurrent layer drops values only between its layers.
  if (const c10::IValue layers = constant("num_layers"); layers.isInt() && layers.toInt() == 1)
    return false;
  for (const std::string_view name : {"p", "dropout"}) {
    if (const c10::IValue rate = constant(name); rate.isDouble()) return rate.toDouble() > 0;
  }
  // Attention, for one, has its dropout under a test of a rate that is 0 in eval mode.
  return AlwaysRuns(node);
}

bool DrawsRandomNumbers(jit::Node* node, const c10::FunctionSchema& schema) {
  const auto has = [&](const char* name) { return schema.argumentIndexWithName(name).has_value(); };
  return AlwaysRuns(node) && node->isNondeterministic() && !has("train") && !has("training") &&
         !has("dropout_p");
}

// `reads` is null for the code of a fork.
void Review(const std::shared_ptr<jit::Graph>& graph, GraphFacts& facts, StateReads* reads) {
  const std::shared_ptr<jit::Graph> inlined = graph->copy();
  jit::Inline(*inlined);
  bool forks = false;
  bool needs_checks = false;
  for (jit::Node* node : NodesIn(inlined->block())) {
    const std::string_view kind = node->kind().toQualString();
    facts.differentiates |= kind == "aten::grad" || kind == "aten::backward";
    forks |= node->hasAttribute(c10::attr::Subgraph);
    needs_checks |= IsLoop(node) || DividesNumbers(node);
    const c10::FunctionSchema* schema = node->maybeSchema();
    if (schema == nullptr || RunsInOneModeOnly(node)) continue;
    if (facts.fixed_training.empty() && IsFixedInTrainMode(node, *schema))
      facts.fixed_training = kind;
    if (facts.draws.empty() && DrawsRandomNumbers(node, *schema)) facts.draws = kind;
  }
  const Aliases aliases(*inlined);
  facts.forks |= forks;
  facts.has_hidden_writes |= aliases.WritesAfter(Sharing::kUndeclared);
  if (reads != nullptr) reads->Add(*inlined);
  if (facts.mixes_rows.empty()) facts.mixes_rows = OperatorThatMixesRows(*inlined, aliases);
  CopyWrittenConstants(graph, *inlined, aliases);
  if (needs_checks) AddRunTimeChecks(*graph);
  if (!forks) return;
  jit::Inline(*graph);
  for (jit::Node* node : NodesIn(graph->block())) {
    if (node->hasAttribute(c10::attr::Subgraph))
      Review(node->g(c10::attr::Subgraph), facts, nullptr);
  }
}

}  // namespace

GraphFacts ReviewGraph(jit::Function& method, StateReads& reads) {
  GraphFacts facts;
  Review(jit::toGraphFunction(method).graph(), facts, &reads);
  // Reviewing a method that calls this one may have cached this one's old graph.
  jit::toGraphFunction(method).clear_optimized_graphs();
  return facts;
}

}  // namespace torchd
