#include "core/module/script/graph_review.h"

#include <algorithm>
#include <memory>
#include <string_view>
#include <vector>

#include "torch/csrc/jit/api/function_impl.h"
#include "torch/csrc/jit/ir/alias_analysis.h"
#include "torch/csrc/jit/ir/constants.h"
#include "torch/csrc/jit/passes/inliner.h"
#include "torch/csrc/jit/runtime/custom_operator.h"

#include "core/module/script/hidden_aliases.h"
#include "core/module/script/nodes.h"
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

// Tracing turns a tensor attribute that is no buffer into a constant of the code, which all
// replicas share. If the method writes to one, make each run start with a copy.
void CopyWrittenConstants(const std::shared_ptr<jit::Graph>& graph,
                          const std::shared_ptr<jit::Graph>& inlined) {
  std::vector<jit::Value*> constants = TensorConstants(*inlined);
  if (constants.empty()) return;

  const auto tensor_of = [](jit::Value* constant) { return constant->node()->t(c10::attr::value); };
  std::vector<at::Tensor> written;
  const jit::AliasDb aliases(inlined);
  for (jit::Value* constant : constants) {
    if (aliases.hasWriters(constant)) written.push_back(tensor_of(constant));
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

// A loop that makes no tensor could not be stopped otherwise.
void PollInLoops(jit::Graph& graph) {
  jit::Inline(graph);
  for (jit::Node* node : NodesIn(graph.block())) {
    if (IsLoop(node)) node->blocks()[0]->prependNode(graph.create(PollSymbol(), 0));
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
bool IsHeldInTraining(jit::Node* node, const c10::FunctionSchema& schema) {
  const auto constant = [&](std::string_view name) {
    const std::optional<int> index = schema.argumentIndexWithName(name);
    return index ? jit::toIValue(node->input(*index)).value_or(c10::IValue()) : c10::IValue();
  };
  const auto is_true = [](const c10::IValue& value) { return value.isBool() && value.toBool(); };
  if (const c10::IValue rate = constant("dropout_p"); rate.isDouble()) return rate.toDouble() > 0;
  if (!is_true(constant("train")) && !is_true(constant("training"))) return false;
  for (const std::string_view name : {"p", "dropout"}) {
    if (const c10::IValue rate = constant(name); rate.isDouble()) return rate.toDouble() > 0;
  }
  // Batch norm that keeps no statistics uses the batch's in eval mode too.
  if (const std::optional<int> mean = schema.argumentIndexWithName("running_mean"))
    return !node->input(*mean)->mustBeNone();
  // Attention, for one, has its dropout under a test of a rate that is 0 in eval mode.
  return AlwaysRuns(node);
}

bool Draws(jit::Node* node, const c10::FunctionSchema& schema) {
  const auto has = [&](const char* name) { return schema.argumentIndexWithName(name).has_value(); };
  return AlwaysRuns(node) && node->isNondeterministic() && !has("train") && !has("training") &&
         !has("dropout_p");
}

void Review(const std::shared_ptr<jit::Graph>& graph, GraphFacts& facts) {
  const std::shared_ptr<jit::Graph> inlined = graph->copy();
  jit::Inline(*inlined);
  bool forks = false;
  bool loops = false;
  for (jit::Node* node : NodesIn(inlined->block())) {
    const std::string_view kind = node->kind().toQualString();
    facts.differentiates |= kind == "aten::grad" || kind == "aten::backward";
    forks |= node->hasAttribute(c10::attr::Subgraph);
    loops |= IsLoop(node);
    const c10::FunctionSchema* schema = node->maybeSchema();
    if (schema == nullptr || RunsInOneModeOnly(node)) continue;
    if (facts.fixed_training.empty() && IsHeldInTraining(node, *schema))
      facts.fixed_training = kind;
    if (facts.draws.empty() && Draws(node, *schema)) facts.draws = kind;
  }
  if (MarkWritesThroughHiddenAliases(inlined)) {
    jit::Inline(*graph);
    MarkWritesThroughHiddenAliases(graph);
  }
  CopyWrittenConstants(graph, inlined);
  if (loops) PollInLoops(*graph);
  if (!forks) return;
  jit::Inline(*graph);
  for (jit::Node* node : NodesIn(graph->block())) {
    if (node->hasAttribute(c10::attr::Subgraph)) Review(node->g(c10::attr::Subgraph), facts);
  }
}

}  // namespace

GraphFacts ReviewGraph(jit::Function& method) {
  GraphFacts facts;
  Review(jit::toGraphFunction(method).graph(), facts);
  // Inlining it into a method that was reviewed before has cached its old code.
  jit::toGraphFunction(method).clear_optimized_graphs();
  return facts;
}

}  // namespace torchd
