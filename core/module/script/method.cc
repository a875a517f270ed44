#include "core/module/script/method.h"

#include <algorithm>
#include <mutex>
#include <optional>
#include <utility>

#include "c10/core/InferenceMode.h"
#include "torch/csrc/jit/api/function_impl.h"
#include "torch/csrc/jit/passes/autocast.h"
#include "torch/csrc/jit/passes/constant_propagation.h"
#include "torch/csrc/jit/passes/inliner.h"
#include "torch/csrc/jit/python/update_graph_executor_opt.h"
#include "torch/csrc/jit/runtime/interpreter.h"

#include "core/module/graph/nodes.h"
#include "core/module/script/binding.h"
#include "core/tensor/kind.h"

namespace torchd {
namespace {

using c10::IValue;

c10::TypePtr ResultType(const torch::jit::Function& function) {
  return function.getSchema().returns().at(0).type();
}

void RunHere(const std::function<void()>& task) { task(); }

IValue Invoke(torch::jit::Function& function, std::vector<IValue> stack) {
  function.run(stack);
  return std::move(stack.back());
}

std::shared_ptr<torch::jit::Graph> GraphAsWritten(torch::jit::Function& function) {
  std::shared_ptr<torch::jit::Graph> graph = torch::jit::toGraphFunction(function).graph()->copy();
  torch::jit::Inline(*graph);
  // `with torch.autocast` does nothing until a pass has turned it into casts.
  if (std::ranges::count(NodesIn(graph->block()), c10::prim::Enter, &torch::jit::Node::kind) > 0) {
    torch::jit::ConstantPropagationImmutableTypes(graph);
    torch::jit::Autocast(graph);
  }
  return graph;
}

}  // namespace

struct ScriptMethod::AsWritten {
  std::once_flag compiled;
  std::optional<torch::jit::Code> code;
};

ScriptMethod::ScriptMethod(const c10::ClassType& owner, torch::jit::Function& function, Needs needs)
    : function_(&function), needs_(needs), as_written_(std::make_shared<AsWritten>()) {
  if (name() != "forward") return;
  pre_hooks_ = owner.getForwardPreHooks();
  hooks_ = owner.getForwardHooks();
}

ScriptMethod ScriptMethod::WithCode(const std::shared_ptr<torch::jit::Graph>& graph) const {
  ScriptMethod method = *this;
  method.own_code_ = std::make_shared<const torch::jit::Code>(graph, name());
  return method;
}

Signature ScriptMethod::Describe(const std::vector<IValue>& examples) const {
  c10::TypePtr type = ResultType(*function_);
  for (const torch::jit::Function* hook : hooks_) {
    if (ResultType(*hook)->kind() != c10::TypeKind::NoneType) type = ResultType(*hook);
  }
  return SignatureOf(function_->getSchema(), type, examples);
}

absl::StatusOr<Values> ScriptMethod::Call(const IValue& self, const Values& inputs) const {
  if (check_) {
    ABSL_RETURN_IF_ERROR(check_(inputs));
  }
  const c10::impl::ForceDispatchKeyGuard restores_autocast;
  // The guard also covers the method's hooks and forks.
  std::optional<torch::jit::GraphOptimizerEnabledGuard> optimizes;
  if (needs_.as_written) optimizes.emplace(false);
  if (!needs_.autograd) return CallWithHooks(self, inputs);
  // Leaving inference mode turns autograd on. Tensors made in that mode cannot take part in it.
  const c10::InferenceMode autograd(false);
  Values copies = inputs;
  for (NamedValue& input : copies) {
    if (input.tensor() != nullptr) input.value = input.tensor()->clone();
  }
  ABSL_ASSIGN_OR_RETURN(Values outputs, CallWithHooks(self, copies));
  for (NamedValue& output : outputs) {
    if (output.tensor() != nullptr) output.value = output.tensor()->detach();
  }
  return outputs;
}

absl::StatusOr<Values> ScriptMethod::CallWithHooks(const IValue& self, const Values& inputs) const {
  std::vector<IValue> stack = {self};
  ABSL_RETURN_IF_ERROR(BindArguments(function_->getSchema(), inputs, stack));
  const auto arguments = [&] {
    return c10::ivalue::Tuple::create(std::vector(stack.begin() + 1, stack.end()));
  };
  for (torch::jit::Function* hook : pre_hooks_) {
    const IValue changed = Invoke(*hook, {self, arguments()});
    if (changed.isNone()) continue;
    stack = changed.isTuple() ? changed.toTupleRef().elements().vec() : std::vector{changed};
    stack.insert(stack.begin(), self);
  }
  const IValue given = hooks_.empty() ? IValue() : IValue(arguments());
  IValue result = RunFunction(std::move(stack));
  const torch::jit::Function* author = function_;
  for (torch::jit::Function* hook : hooks_) {
    IValue changed = Invoke(*hook, {self, given, result});
    if (changed.isNone()) continue;
    result = std::move(changed);
    author = hook;
  }
  return FlattenResult(ResultType(*author), result);
}

IValue ScriptMethod::RunFunction(std::vector<IValue> stack) const {
  // The optimiser's fused kernels would hide operations from kinds.
  if (own_code_ == nullptr && torch::jit::getGraphExecutorOptimize() && !KindTracking::IsOn()) {
    if (!needs_.forks) return Invoke(*function_, std::move(stack));
    const c10::intrusive_ptr<c10::ivalue::Future> result = function_->runAsync(stack, RunHere);
    result->wait();
    return result->value();
  }
  if (own_code_ == nullptr) {
    std::call_once(as_written_->compiled,
                   [&] { as_written_->code.emplace(GraphAsWritten(*function_), name()); });
  }
  torch::jit::InterpreterState(own_code_ != nullptr ? *own_code_ : *as_written_->code, RunHere)
      .run(stack);
  return std::move(stack.back());
}

}  // namespace torchd
