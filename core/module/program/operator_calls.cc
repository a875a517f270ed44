#include "core/module/program/operator_calls.h"

#include <algorithm>
#include <array>
#include <memory>
#include <stdexcept>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "torch/csrc/jit/runtime/operator.h"

#include "core/base/text.h"
#include "core/module/graph/nodes.h"
#include "core/module/program/numbers.h"
#include "core/module/program/own_operators.h"
#include "core/module/program/schema.h"

namespace torchd {
namespace {

namespace jit = torch::jit;

// Operators that do the same as others, which the optimiser knows. The first one's arguments start
// the second one's.
constexpr auto kSameOperators = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"aten.sym_size.int", "aten.size.int"},
    {"aten.sym_numel.default", "aten.numel.default"},
    {"aten.lift_fresh_copy.default", "aten.clone.default"},
    {"aten._unsafe_view.default", "aten.view.default"},
});

// These matter only to autograd, or to a compiler.
constexpr auto kIdentityOperators =
    std::to_array<std::string_view>({"aten.detach_.default", "aten.requires_grad_.default"});
constexpr auto kIgnoredOperators =
    std::to_array<std::string_view>({"aten._assert_tensor_metadata.default"});

const c10::FunctionSchema& FindSchema(std::string_view target) {
  for (const auto& [name, same] : kSameOperators) {
    if (target == name) target = same;
  }
  std::vector<std::string> parts = absl::StrSplit(target, '.');
  parts.resize(3);
  const std::string name = absl::StrCat(parts[0], "::", parts[1]);
  const auto found = jit::findOperatorFor({name, parts[2] == "default" ? "" : parts[2]});
  if (found != nullptr) return found->schema();
  if (parts[0] == "aten" || parts[0] == "prims") schema::Refuse("the operator " + Quote(target));
  throw std::invalid_argument("Unknown builtin op: " + name);  // see RewordIfLibraryIsMissing
}

bool IsNumber(const jit::Value* value) {
  return value->type()->isSubtypeOf(*c10::NumberType::get()) ||
         value->type()->kind() == c10::TypeKind::BoolType;
}

jit::Value* Coerce(jit::Graph& graph, const CallArgument& given, c10::TypePtr type);

jit::Value* CoerceList(jit::Graph& graph, const std::vector<CallArgument>& members,
                       const c10::TypePtr& element) {
  std::vector<jit::Value*> values;
  c10::List<int64_t> ints;
  for (const CallArgument& member : members) {
    values.push_back(Coerce(graph, member, element));
    if (const c10::IValue constant = ConstantOrNone(values.back()); constant.isInt())
      ints.push_back(constant.toInt());
  }
  if (element->kind() != c10::TypeKind::IntType || ints.size() < values.size())
    return graph.insertNode(graph.createList(element, values))->output();
  return graph.insertConstant(ints);
}

// Makes the conversions that PyTorch makes for an argument from Python.
jit::Value* Coerce(jit::Graph& graph, const CallArgument& given, c10::TypePtr type) {
  using enum c10::TypeKind;
  jit::Value* const value = given.value;
  if (value != nullptr && value->type()->isSubtypeOf(*type)) return value;
  if (type->kind() == OptionalType) type = type->containedType(0);
  if (type->kind() == ListType)
    return CoerceList(graph, value != nullptr ? std::vector{given} : given.members,
                      type->containedType(0));
  if (value == nullptr || !IsNumber(value))
    throw std::invalid_argument("expected " + type->repr_str());
  if (type->kind() == TensorType) return InsertNumberAsTensor(value);
  if (type->kind() == NumberType) return InsertBoolAsScalar(value);
  const auto apply = [&](const char* operation, jit::Value* operand) {
    return InsertArithmetic(graph, *FindNumberOperation(operation), {&operand, 1}, type);
  };
  if (type->kind() == BoolType) return apply("not", apply("not", value));
  if (type->kind() != IntType && type->kind() != FloatType)
    throw std::invalid_argument("expected " + type->repr_str());
  return apply(type->kind() == IntType ? "int" : "float", value);
}

// Export writes x * 2 as mul.Tensor. mul.Scalar does the same, and is what the optimiser knows.
const c10::FunctionSchema& SchemaToCall(std::string_view target,
                                        const std::map<std::string, CallArgument>& arguments) {
  const c10::FunctionSchema& called = FindSchema(target);
  const auto other = arguments.find("other");
  if (other == arguments.end() || other->second.value == nullptr ||
      !IsNumber(other->second.value) || !called.overload_name().starts_with("Tensor"))
    return called;
  const auto found =
      jit::findOperatorFor({called.name(), "Scalar" + called.overload_name().substr(6)});
  return found != nullptr ? found->schema() : called;
}

std::vector<jit::Value*> Bind(jit::Graph& graph, const c10::FunctionSchema& called,
                              const std::map<std::string, CallArgument>& arguments) {
  std::vector<jit::Value*> inputs;
  size_t used = 0;
  for (const c10::Argument& formal : called.arguments()) {
    try {
      auto given = arguments.find(formal.name());
      if (given == arguments.end()) given = arguments.find(absl::StrCat(inputs.size()));
      if (given != arguments.end()) {
        inputs.push_back(Coerce(graph, given->second, formal.type()));
        ++used;
      } else if (const std::optional<c10::IValue>& fallback = formal.default_value()) {
        inputs.push_back(Coerce(graph, {graph.insertConstant(*fallback)}, formal.type()));
      } else {
        throw std::invalid_argument("it is missing");
      }
    } catch (const std::invalid_argument& error) {
      throw std::invalid_argument(absl::StrCat("the argument ", Quote(formal.name()), " of ",
                                               called.name(), " is wrong: ", error.what()));
    }
  }
  if (used < arguments.size()) schema::Refuse("an unknown argument of " + called.name());
  return inputs;
}

// A "hacked twin" is the same operator, for a list of tensors that has no None.
bool IsCallOf(const jit::Node* node, const c10::FunctionSchema& called) {
  const c10::FunctionSchema* const chosen = node->maybeSchema();
  return chosen != nullptr && (chosen->operator_name() == called.operator_name() ||
                               chosen->overload_name().ends_with("hacked_twin"));
}

}  // namespace

std::vector<jit::Value*> InsertOperatorCall(jit::Graph& graph, std::string_view target,
                                            const std::map<std::string, CallArgument>& arguments) {
  if (std::ranges::count(kIgnoredOperators, target) > 0) return {};
  if (std::ranges::count(kIdentityOperators, target) > 0)
    return {Coerce(graph, arguments.at("self"), c10::TensorType::get())};
  const c10::FunctionSchema& called = SchemaToCall(target, arguments);
  if (called.is_vararg() || called.is_varret()) schema::Refuse("the operator " + Quote(target));
  const std::vector<jit::Value*> inputs = Bind(graph, called, arguments);
  if (called.returns().empty() && !called.is_mutable()) {
    InsertCheck(graph, called, inputs);
    return {};
  }
  jit::Node* const node =
      graph.insertNode(graph.create(c10::Symbol::fromQualString(called.name()), inputs, 0));
  for (const c10::Argument& result : called.returns()) node->addOutput()->setType(result.type());
  // A node has no overload's name. LibTorch takes the first overload that its inputs' types fit,
  // and a None fits too many unless it has the argument's own type.
  for (size_t i = 0; i < inputs.size() && !IsCallOf(node, called); ++i) {
    const jit::WithInsertPoint before(node);
    if (inputs[i]->mustBeNone())
      node->replaceInput(
          i, graph.insertConstant(c10::IValue())->setType(called.arguments()[i].type()));
  }
  if (!IsCallOf(node, called))
    schema::Refuse(absl::StrCat("the operator ", Quote(target), " with these arguments"));
  return node->outputs().vec();
}

}  // namespace torchd
