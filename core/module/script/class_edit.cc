#include "core/module/script/class_edit.h"

#include <memory>
#include <utility>

#include "torch/csrc/jit/api/compilation_unit.h"
#include "torch/csrc/jit/api/function_impl.h"

namespace torchd {
namespace {

namespace jit = torch::jit;

// Keeps both units alive: a class does not own its code, and the copied code refers to the old.
struct Units {
  std::shared_ptr<jit::CompilationUnit> old;
  jit::CompilationUnit fresh;
};

jit::Function* CopyFunction(jit::Function& function, const c10::ClassTypePtr& owner,
                            jit::CompilationUnit& unit) {
  const c10::QualifiedName name(*owner->name(), function.name());
  if (jit::Function* copied = unit.find_function(name)) return copied;  // a hook that is used twice
  const std::shared_ptr<jit::Graph> graph = jit::toGraphFunction(function).graph()->copy();
  graph->inputs()[0]->setType(owner);
  std::vector<c10::Argument> arguments = function.getSchema().arguments();
  arguments[0] = arguments[0].cloneWithType(owner);
  jit::Function* copy = unit.create_function(name, graph);
  copy->setSchema(function.getSchema().cloneWithArguments(std::move(arguments)));
  return copy;
}

c10::TypePtr ActualType(const c10::ivalue::Object& object, size_t slot) {
  const c10::TypePtr declared = object.type()->getAttribute(slot);
  const c10::IValue& value = object.getSlot(slot);
  return value.isModule() && declared->kind() == c10::TypeKind::ClassType ? value.type() : declared;
}

}  // namespace

c10::ClassTypePtr GiveOwnClass(c10::ivalue::Object& object) {
  const c10::ClassTypePtr old = object.type();
  const auto units = std::make_shared<Units>(object.compilation_unit());
  const std::shared_ptr<jit::CompilationUnit> unit(units, &units->fresh);
  c10::ClassTypePtr type = c10::ClassType::create(old->name(), unit, /*is_module=*/true);
  unit->register_type(type);
  for (size_t i = 0; i < old->numAttributes(); ++i) {
    type->addAttribute(old->getAttributeName(i), ActualType(object, i), old->is_parameter(i),
                       old->is_buffer(i));
  }
  for (size_t i = 0; i < old->numConstants(); ++i)
    type->addConstant(old->getConstantName(i), old->getConstant(i));
  for (jit::Function* method : old->methods()) type->addMethod(CopyFunction(*method, type, *unit));
  for (jit::Function* hook : old->getForwardPreHooks())
    type->addForwardPreHook(CopyFunction(*hook, type, *unit));
  for (jit::Function* hook : old->getForwardHooks())
    type->addForwardHook(CopyFunction(*hook, type, *unit));

  c10::ivalue::Object retyped(c10::StrongTypePtr(unit, type), type->numAttributes());
  for (size_t i = 0; i < object.slots().size(); ++i) retyped.setSlot(i, object.getSlot(i));
  object = std::move(retyped);
  return type;
}

void ReconcileClasses(c10::ivalue::Object& root) {
  bool stale = false;
  for (size_t i = 0; i < root.slots().size(); ++i) {
    if (!root.getSlot(i).isModule()) continue;
    ReconcileClasses(root.getSlot(i).toObjectRef());
    stale |= ActualType(root, i) != root.type()->getAttribute(i);
  }
  if (stale) GiveOwnClass(root);
}

}  // namespace torchd
