#include "core/module/program/translation.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

#include "core/base/text.h"
#include "core/module/graph/nodes.h"
#include "core/module/program/numbers.h"
#include "core/module/program/own_operators.h"

namespace torchd {
namespace {

namespace jit = torch::jit;

// Nodes and their arguments. A program with a few hundred layers has about a tenth of this.
constexpr size_t kMaxGraphSize = 2'000'000;

void RequireSound(bool holds, std::string_view what) {
  if (!holds) throw std::invalid_argument(absl::StrCat("the program is damaged: ", what));
}

// Null for what is neither a tensor nor a number.
c10::TypePtr TypeOfOutput(const schema::Json& output) {
  const std::string& tag = schema::Tagged(output).tag;
  if (tag == "as_sym_int" || tag == "as_int") return c10::IntType::get();
  if (tag == "as_sym_float" || tag == "as_float") return c10::FloatType::get();
  if (tag == "as_sym_bool" || tag == "as_bool") return c10::BoolType::get();
  return nullptr;
}

void Flatten(const CallArgument& argument, std::vector<jit::Value*>& values) {
  if (argument.value != nullptr) values.push_back(argument.value);
  for (const CallArgument& member : argument.members) Flatten(member, values);
}

jit::Value* AsCondition(jit::Value* value) {
  if (value->type()->kind() == c10::TypeKind::BoolType) return value;
  return value->owningGraph()->insert(c10::aten::Bool, {value});
}

}  // namespace

std::vector<jit::Value*> Translation::Insert(const schema::Json& program, Scope scope) {
  for (const schema::Json& node : schema::ListIn(program.at("nodes"))) InsertNode(node, scope);
  Values outputs;
  for (const schema::Json& output : schema::ListIn(program.at("outputs")))
    Flatten(Read(output, scope), outputs);
  return outputs;
}

void Translation::Grow() {
  if (++size_ > kMaxGraphSize)
    schema::Refuse(absl::StrCat("over ", kMaxGraphSize, " nodes and arguments"));
}

CallArgument Translation::Read(const schema::Json& argument, const Scope& scope) {
  Grow();
  if (const std::string* name = schema::NameIn(argument)) {
    const auto found = scope.find(*name);
    RequireSound(found != scope.end(), "it uses " + Quote(*name) + " before that has a value");
    return {found->second};
  }
  if (const std::optional<c10::IValue> constant = schema::ConstantIn(argument))
    return {graph_.insertConstant(
        constant->isDevice() && constant->toDevice() == from_ ? to_ : *constant)};
  // The tag of a list's members is the list's own, in the singular.
  const auto [tag, members] = schema::Tagged(argument);
  const std::map<std::string_view, std::string> lists_of_lists = {
      {"as_nested_tensors", "as_tensors"},
      {"as_int_lists", "as_ints"},
      {"as_float_lists", "as_floats"}};
  const std::string member_tag = lists_of_lists.contains(tag)
                                     ? lists_of_lists.at(tag)
                                     : std::string(absl::StripSuffix(tag, "s"));
  CallArgument list;
  for (const schema::Json& member : members)
    list.members.push_back(Read(schema::Json::object({{member_tag, member}}), scope));
  return list;
}

void Translation::Define(const schema::Json& output, jit::Value* value, Scope& scope) {
  const auto [tag, members] = schema::Tagged(output);
  if (tag == "as_tensors") {
    RequireSound(value->type()->isSubtypeOf(*c10::ListType::ofTensors()),
                 "it unpacks what is no list");
    jit::Node* const unpack =
        graph_.insertNode(graph_.createListUnpack(value, schema::ListIn(members).size()));
    for (size_t i = 0; i < members.size(); ++i)
      scope[schema::TextIn(members[i].at("name"))] = unpack->output(i);
    return;
  }
  const std::string* const name = schema::NameIn(output);
  if (name == nullptr) return;
  const c10::TypePtr type = tag == "as_tensor" ? c10::TensorType::get() : TypeOfOutput(output);
  RequireSound(type != nullptr, Quote(*name) + " has an unknown type");
  // item() gives a Scalar, and some operators an optional tensor.
  if (type->isSubtypeOf(*value->type()) ||
      (value->type()->kind() == c10::TypeKind::NumberType && tag != "as_tensor"))
    value->setType(type);
  RequireSound(value->type()->isSubtypeOf(*type), Quote(*name) + " has the wrong type");
  scope[*name] = value;
}

void Translation::InsertNode(const schema::Json& node, Scope& scope) {
  Grow();
  std::string_view target = schema::TextIn(node.at("target"));
  const schema::Json::array_t& inputs = schema::ListIn(node.at("inputs"));
  const schema::Json::array_t& outputs = schema::ListIn(node.at("outputs"));
  Values results;
  if (target == "torch.ops.higher_order.with_effects") {
    results = InsertWithEffects(node.at("inputs"), scope);
    results.resize(outputs.size(), results[0]);
  } else if (absl::ConsumePrefix(&target, "torch.ops.higher_order.")) {
    results = InsertHigherOrder(target, node.at("inputs"), scope);
  } else if (absl::ConsumePrefix(&target, "torch.ops.")) {
    std::map<std::string, CallArgument> arguments;
    for (const schema::Json& input : inputs)
      arguments[input.at("name")] = Read(input.at("arg"), scope);
    NoteModules(node, arguments);
    results = InsertOperatorCall(graph_, target, arguments);
  } else if (const std::optional<size_t> operation = FindNumberOperation(target)) {
    Values operands;
    for (const schema::Json& input : inputs) Flatten(Read(input.at("arg"), scope), operands);
    const c10::TypePtr type = TypeOfOutput(outputs.at(0));
    if (type == nullptr || operands.size() != NumberOperationAt(*operation).arity ||
        std::ranges::any_of(operands, HoldsTensors))
      schema::Refuse(absl::StrCat("a call of ", Quote(target), " on other things than numbers"));
    results = {InsertArithmetic(graph_, *operation, operands, type)};
  } else {
    schema::Refuse("a call of the Python function " + Quote(target));
  }
  if (results.empty()) return;
  RequireSound(results.size() == outputs.size(), Quote(target) + " has another number of results");
  for (size_t i = 0; i < results.size(); ++i) Define(outputs[i], results[i], scope);
}

Translation::Values Translation::InsertHigherOrder(std::string_view name,
                                                   const schema::Json& inputs, const Scope& scope) {
  if (name != "cond" && name != "while_loop" && name != "wrap_with_autocast" &&
      name != "wrap_with_set_grad_enabled")
    schema::Refuse("the higher-order operator " + Quote(name));
  // Each takes some settings, then functions, then what is passed to the functions.
  Values settings;
  std::vector<const schema::Json*> functions;
  Values passed;
  size_t in_first_list = 0;
  for (const schema::Json& input : inputs) {
    if (const schema::Json& argument = input.at("arg"); argument.contains("as_graph")) {
      functions.push_back(&argument["as_graph"].at("graph"));
    } else {
      Flatten(Read(argument, scope), functions.empty() ? settings : passed);
      if (in_first_list == 0) in_first_list = passed.size();
    }
  }
  if (name == "cond")
    return InsertBranches(settings.at(0), *functions.at(0), *functions.at(1), passed);
  if (name == "while_loop") {
    const auto split = passed.begin() + static_cast<ptrdiff_t>(in_first_list);
    return InsertLoop(*functions.at(0), *functions.at(1), {passed.begin(), split},
                      {split, passed.end()});
  }
  if (name == "wrap_with_autocast") return InsertWithAutocast(settings, *functions.at(0), passed);
  return InsertCall(*functions.at(0), passed);
}

// The inputs are a token, an operator and its arguments. The token only keeps such calls in order,
// and comes back as the first result.
Translation::Values Translation::InsertWithEffects(const schema::Json& inputs, const Scope& scope) {
  Values results;
  Flatten(Read(inputs.at(0).at("arg"), scope), results);
  RequireSound(results.size() == 1, "a call has no token");
  std::map<std::string, CallArgument> arguments;
  for (size_t i = 2; i < inputs.size(); ++i) {
    const std::string& name = schema::TextIn(inputs.at(i).at("name"));
    arguments[name.empty() ? absl::StrCat(i - 2) : name] = Read(inputs[i].at("arg"), scope);
  }
  const std::string& target = schema::TextIn(inputs.at(1).at("arg").at("as_operator"));
  for (jit::Value* value :
       InsertOperatorCall(graph_, absl::StripPrefix(target, "torch.ops."), arguments))
    results.push_back(value);
  return results;
}

Translation::Values Translation::InsertCall(const schema::Json& function, const Values& arguments) {
  const schema::Json::array_t& inputs = schema::ListIn(function.at("inputs"));
  RequireSound(inputs.size() == arguments.size(), "a function has another number of arguments");
  Scope scope;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (const std::string* name = schema::NameIn(inputs[i])) scope[*name] = arguments[i];
  }
  return Insert(function, std::move(scope));
}

Translation::Values Translation::InsertBranches(jit::Value* condition, const schema::Json& if_true,
                                                const schema::Json& if_false,
                                                const Values& arguments) {
  jit::Node* const node =
      graph_.insertNode(graph_.create(c10::prim::If, {AsCondition(condition)}, 0));
  for (const schema::Json* branch : {&if_true, &if_false}) {
    jit::Block* const block = node->addBlock();
    const jit::WithInsertPoint inside(block);
    for (jit::Value* output : InsertCall(*branch, arguments)) block->registerOutput(output);
  }
  const at::ArrayRef<jit::Value*> outputs = node->blocks()[0]->outputs();
  RequireSound(std::ranges::equal(outputs, node->blocks()[1]->outputs(),
                                  [](auto* a, auto* b) { return *a->type() == *b->type(); }),
               "the branches of a cond give different types");
  for (const jit::Value* output : outputs) node->addOutput()->setType(output->type());
  return node->outputs().vec();
}

Translation::Values Translation::InsertLoop(const schema::Json& condition, const schema::Json& body,
                                            const Values& carried, const Values& others) {
  const auto call = [&](const schema::Json& function, Values arguments) {
    arguments.insert(arguments.end(), others.begin(), others.end());
    return InsertCall(function, arguments);
  };
  Values inputs = {graph_.insertConstant(INT64_MAX), AsCondition(call(condition, carried).at(0))};
  inputs.insert(inputs.end(), carried.begin(), carried.end());
  jit::Node* const node = graph_.insertNode(graph_.create(c10::prim::Loop, inputs, 0));
  jit::Block* const block = node->addBlock();
  const jit::WithInsertPoint inside(block);
  block->addInput()->setType(c10::IntType::get());
  Values current;
  for (const jit::Value* value : carried) {
    current.push_back(block->addInput()->setType(value->type()));
    node->addOutput()->setType(value->type());
  }
  const Values next = call(body, current);
  RequireSound(
      std::ranges::equal(next, carried, [](auto* a, auto* b) { return *a->type() == *b->type(); }),
      "a loop changes the types of its values");
  block->registerOutput(AsCondition(call(condition, next).at(0)));
  for (jit::Value* value : next) block->registerOutput(value);
  return node->outputs().vec();
}

// The settings are torch.autocast's: a device type, a dtype or None, and whether it is enabled.
Translation::Values Translation::InsertWithAutocast(const Values& settings,
                                                    const schema::Json& function,
                                                    const Values& arguments) {
  const Autocast outer =
      autocast_.value_or(Autocast{from_.is_cpu() ? at::kBFloat16 : at::kHalf, false});
  const c10::IValue dtype = ConstantOrNone(settings.at(1));
  const Autocast inner{dtype.isNone() ? outer.dtype : dtype.toScalarType(),
                       IsTrue(ConstantOrNone(settings.at(2)))};
  const bool applies =
      c10::Device(ConstantOrNone(settings[0]).toStringRef()).type() == from_.type();
  if (!applies || (!inner.is_on && !outer.is_on)) return InsertCall(function, arguments);
  RequireSound(
      inner.dtype == at::kBFloat16 || inner.dtype == at::kHalf || inner.dtype == at::kFloat,
      "autocast has an unknown dtype");
  autocast_ = inner;
  InsertAutocast(graph_, to_.type(), inner.dtype, inner.is_on);
  Values outputs = InsertCall(function, arguments);
  autocast_ = outer;
  InsertAutocast(graph_, to_.type(), outer.dtype, outer.is_on);
  return outputs;
}

// A node's nn_module_stack has "KEY,PATH,CLASS" for each module that it is in, joined by ';'.
void Translation::NoteModules(const schema::Json& node,
                              const std::map<std::string, CallArgument>& arguments) {
  const std::string stack = node.at("metadata").value("nn_module_stack", "");
  std::set<std::string> own_weights;
  for (const std::string_view entry : absl::StrSplit(stack, ';')) {
    const std::vector<std::string> parts = absl::StrSplit(entry, ',');
    if (parts.size() != 3) continue;
    classes_.emplace(parts[1], parts[2]);
    own_weights.insert(parts[1] + ".weight");
  }
  Values values;
  for (const auto& [name, argument] : arguments) Flatten(argument, values);
  for (const jit::Value* value : values) {
    if (value->node()->kind() != c10::prim::GetAttr) continue;
    const std::string& name = value->node()->s(c10::attr::name);
    if (!own_weights.contains(name)) stray_weights_.insert(name);
  }
}

}  // namespace torchd
