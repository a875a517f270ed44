#include "core/module/program/own_operators.h"

#include <string>
#include <utility>
#include <vector>

#include "ATen/ScalarOps.h"
#include "ATen/autocast_mode.h"
#include "torch/csrc/jit/runtime/custom_operator.h"

#include "core/module/program/numbers.h"

namespace torchd {
namespace {

namespace jit = torch::jit;

void RunArithmetic(jit::Stack& stack) {
  NumberOperands operands;
  for (size_t i = operands.size(); i-- > 0;) operands[i] = jit::pop(stack).toScalar();
  stack.back() = NumberOperationAt(stack.back().toInt()).apply(operands);
}

void RunCheck(jit::Stack& stack) {
  jit::Stack arguments = jit::pop(stack).toTupleRef().elements().vec();
  const std::string overload = jit::pop(stack).toStringRef();
  jit::findOperatorFor({jit::pop(stack).toStringRef(), overload})->getOperation()(arguments);
  stack.emplace_back(true);
}

void RunAutocast(jit::Stack& stack) {
  const bool is_on = jit::pop(stack).toBool();
  const at::ScalarType dtype = jit::pop(stack).toScalarType();
  const c10::DeviceType device = jit::pop(stack).toDevice().type();
  at::autocast::set_autocast_cache_enabled(false);  // it would keep weights past a swap
  at::autocast::set_autocast_dtype(device, dtype);
  at::autocast::set_autocast_enabled(device, is_on);
}

jit::Node* InsertOwn(jit::Graph& graph, const char* name, at::ArrayRef<jit::Value*> inputs,
                     const c10::TypePtr& type) {
  // No pass folds, moves or removes a conservative operator.
  using enum c10::AliasAnalysisKind;
  static const jit::RegisterOperators operators({
      jit::Operator("torchd::arithmetic(int operation, Any a, Any b, Any c) -> Any", RunArithmetic,
                    FROM_SCHEMA),
      jit::Operator(
          "torchd::as_tensor(Any number) -> Tensor",
          [](jit::Stack& stack) {
            stack.back() = at::native::wrapped_scalar_tensor(stack.back().toScalar());
          },
          CONSERVATIVE),
      jit::Operator(
          "torchd::as_scalar(bool truth) -> Scalar", [](jit::Stack& /*stack*/) {}, CONSERVATIVE),
      jit::Operator("torchd::check(str name, str overload, Any arguments) -> bool", RunCheck,
                    FROM_SCHEMA),
      jit::Operator(
          "torchd::keep(bool checked) -> ()", [](jit::Stack& stack) { stack.pop_back(); },
          CONSERVATIVE),
      jit::Operator("torchd::autocast(Device device, int dtype, bool is_on) -> ()", RunAutocast,
                    CONSERVATIVE),
  });
  const auto symbol = c10::Symbol::fromQualString(std::string("torchd::") + name);
  jit::Node* const node = graph.insertNode(graph.create(symbol, inputs, type != nullptr ? 1 : 0));
  if (type != nullptr) node->output()->setType(type);
  return node;
}

}  // namespace

jit::Value* InsertArithmetic(jit::Graph& graph, size_t operation,
                             std::span<jit::Value* const> operands, const c10::TypePtr& type) {
  std::vector inputs = {graph.insertConstant(static_cast<int64_t>(operation))};
  inputs.insert(inputs.end(), operands.begin(), operands.end());
  inputs.resize(1 + NumberOperands().size(), inputs[0]);
  return InsertOwn(graph, "arithmetic", inputs, type)->output();
}

jit::Value* InsertNumberAsTensor(jit::Value* number) {
  return InsertOwn(*number->owningGraph(), "as_tensor", number, c10::TensorType::get())->output();
}

jit::Value* InsertBoolAsScalar(jit::Value* truth) {
  return InsertOwn(*truth->owningGraph(), "as_scalar", truth, c10::NumberType::get())->output();
}

void InsertCheck(jit::Graph& graph, const c10::FunctionSchema& check,
                 std::span<jit::Value* const> arguments) {
  jit::Node* const tuple =
      graph.insertNode(graph.createTuple({arguments.data(), arguments.size()}));
  const std::vector inputs = {graph.insertConstant(check.name()),
                              graph.insertConstant(check.overload_name()), tuple->output()};
  InsertOwn(graph, "keep", InsertOwn(graph, "check", inputs, c10::BoolType::get())->output(),
            nullptr);
}

void InsertAutocast(jit::Graph& graph, c10::DeviceType device, at::ScalarType dtype, bool is_on) {
  InsertOwn(graph, "autocast",
            {graph.insertConstant(c10::Device(device)), graph.insertConstant(dtype),
             graph.insertConstant(is_on)},
            nullptr);
}

}  // namespace torchd
