#include "core/module/script/script_module.h"

#include <algorithm>
#include <sstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "re2/re2.h"
#include "torch/csrc/jit/api/module.h"
#include "torch/csrc/jit/runtime/graph_executor.h"

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/module/script/archive.h"
#include "core/module/script/binding.h"
#include "core/module/script/class_edit.h"
#include "core/module/script/method.h"
#include "core/module/script/object_clone.h"
#include "core/module/script/script_state.h"
#include "core/tensor/clone.h"
#include "core/tensor/errors.h"
#include "core/tensor/kind.h"
#include "core/tensor/scope.h"

namespace torchd {
namespace {

namespace jit = torch::jit;
using c10::IValue;

// Whether TorchScript can store `value` as a class constant.
bool IsConstant(const IValue& value) {
  if (value.isTuple()) return std::ranges::all_of(value.toTupleRef().elements(), IsConstant);
  return value.isInt() || value.isDouble() || value.isBool() || value.isString() || value.isNone();
}

}  // namespace

absl::StatusOr<ScriptModule> ScriptModule::Load(const ByteSource& file, c10::Device device) {
  const NoScope no_scope;
  ABSL_ASSIGN_OR_RETURN(ScriptArchive archive, ReadScriptArchive(file, device));
  ABSL_ASSIGN_OR_RETURN(ScriptModule module, FromValue(archive.root));
  module.extra_files_ = std::move(archive.extra_files);
  return module;
}

absl::StatusOr<ScriptModule> ScriptModule::FromValue(const IValue& value) {
  if (!value.isModule()) {
    return InvalidArgument(
        "it is no script module, but ",
        value.isObject() ? "an instance of " + value.type()->repr_str() : value.tagKind());
  }
  ScriptModule module(value.toObject());
  for (const auto& [name, parameter] : module.Parameters()) MarkAsParameter(parameter);
  return module;
}

absl::StatusOr<ScriptModule> ScriptModule::Clone() const {
  return CatchErrors([&]() -> absl::StatusOr<ScriptModule> {
    return ScriptModule(DeepClone(object_).toObject(), extra_files_);
  });
}

absl::StatusOr<ScriptModule> ScriptModule::CloneWith(const StateDict& weights,
                                                     bool may_grow) const {
  return CatchErrors([&]() -> absl::StatusOr<ScriptModule> {
    const IValue prototype = DeepClone(object_);
    TensorCloner tensors;
    StateDict own_weights;
    const StateLayout layout = LayOutScriptState(prototype.toObjectRef(), own_weights);
    ABSL_RETURN_IF_ERROR(layout.Bind(weights, tensors, may_grow));
    return ScriptModule(ObjectCloner(tensors).Clone(prototype).toObject(), extra_files_);
  });
}

std::string ScriptModule::type_name() const {
  std::vector<std::string> atoms = object_->type()->name()->atoms();
  std::erase_if(atoms, [](const std::string& atom) {
    return atom == "__torch__" || atom.starts_with("___torch_mangle_");
  });
  return absl::StrJoin(atoms, ".");
}

void ScriptModule::Train(bool on) const {
  if (object_->type()->hasAttribute("training")) object_->setAttr("training", on);
  for (const auto& [name, child] : Children()) child.Train(on);
}

bool ScriptModule::is_training() const {
  return object_->type()->hasAttribute("training") && object_->getAttr("training").toBool();
}

absl::Status ScriptModule::To(c10::Device device) const {
  return CatchErrors([&] {
    TensorCloner tensors(device);
    ObjectCloner(tensors).Clone(object_);
    tensors.OverwriteSources();
    return absl::OkStatus();
  });
}

ScriptModule::Named<at::Tensor> ScriptModule::Parameters(Depth depth) const {
  return Tensors(depth, /*parameters=*/true);
}

ScriptModule::Named<at::Tensor> ScriptModule::Buffers(Depth depth) const {
  return Tensors(depth, /*parameters=*/false);
}

ScriptModule::Named<at::Tensor> ScriptModule::Tensors(Depth depth, bool parameters) const {
  Named<at::Tensor> found;
  for (StateLayout::Entry& entry : ScriptStateOf(*object_, depth == Depth::kRecursive)) {
    if (entry.is_parameter == parameters)
      found.emplace_back(std::move(entry.name), std::move(entry.tensor));
  }
  return found;
}

ScriptModule::Named<ScriptModule> ScriptModule::Children(Depth depth) const {
  Named<ScriptModule> found;
  for (size_t slot = 0; slot < object_->slots().size(); ++slot) {
    if (!object_->getSlot(slot).isModule()) continue;
    const std::string& name = object_->type()->getAttributeName(slot);
    const ScriptModule child(object_->getSlot(slot).toObject());
    found.emplace_back(name, child);
    if (depth == Depth::kOwn) continue;
    for (auto& [path, descendant] : child.Children(depth))
      found.emplace_back(absl::StrCat(name, ".", path), std::move(descendant));
  }
  return found;
}

absl::Status ScriptModule::CheckNewName(const std::string& name) const {
  if (!RE2::FullMatch(name, R"(\w+)"))
    return InvalidArgument(Quote(name), " is no name for a member; use letters, digits and '_'");
  const c10::ClassTypePtr type = object_->type();
  if (!type->hasAttribute(name) && !type->hasConstant(name) && !type->hasMethod(name))
    return absl::OkStatus();
  return absl::AlreadyExistsError(
      absl::StrCat("the module has a member ", Quote(name), " already"));
}

absl::Status ScriptModule::RegisterTensor(const std::string& name, const at::Tensor& tensor,
                                          bool is_parameter) const {
  ABSL_RETURN_IF_ERROR(CheckNewName(name));
  if (!tensor.defined() || (is_parameter && !tensor.is_leaf())) {
    return InvalidArgument(Quote(name),
                           tensor.defined() ? " is no leaf; detach it first" : " is undefined");
  }
  return CatchErrors([&] {
    GiveOwnClass(*object_)->addAttribute(name, c10::TensorType::get(), is_parameter, !is_parameter);
    object_->setAttr(name, tensor);
    if (tensor.has_storage()) DetachFromAnyScope(tensor.storage());
    if (is_parameter) MarkAsParameter(tensor);
    return absl::OkStatus();
  });
}

absl::Status ScriptModule::RegisterParameter(const std::string& name,
                                             const at::Tensor& parameter) const {
  return RegisterTensor(name, parameter, /*is_parameter=*/true);
}

absl::Status ScriptModule::RegisterBuffer(const std::string& name, const at::Tensor& buffer,
                                          bool persistent) const {
  if (persistent) return RegisterTensor(name, buffer, /*is_parameter=*/false);
  return InvalidArgument("buffer ", Quote(name),
                         " cannot be non-persistent: TorchScript saves every buffer");
}

absl::Status ScriptModule::RegisterChild(const std::string& name, const IValue& child) const {
  ABSL_RETURN_IF_ERROR(CheckNewName(name));
  const absl::StatusOr<ScriptModule> module = FromValue(child);
  ABSL_RETURN_IF_ERROR(Annotate(module.status(), absl::StrCat("child ", Quote(name))));
  const auto is_this = [&](const auto& named) { return named.second.object_ == object_; };
  if (module->object_ == object_ ||
      std::ranges::any_of(module->Children(Depth::kRecursive), is_this))
    return InvalidArgument("child ", Quote(name), " holds its own parent");
  return CatchErrors([&] {
    GiveOwnClass(*object_)->addAttribute(name, child.type());
    object_->setAttr(name, child);
    return absl::OkStatus();
  });
}

absl::Status ScriptModule::AddConstant(const std::string& name, const IValue& constant) const {
  ABSL_RETURN_IF_ERROR(CheckNewName(name));
  if (!IsConstant(constant)) {
    return InvalidArgument("constant ", Quote(name), " is a ", constant.tagKind(),
                           "; expected a number, a bool, a string, None, or a tuple of those");
  }
  return CatchErrors([&] {
    GiveOwnClass(*object_)->addConstant(name, constant);
    return absl::OkStatus();
  });
}

std::optional<IValue> ScriptModule::FindConstant(const std::string& name) const {
  return object_->type()->findConstant(name);
}

std::vector<ScriptModule::Method> ScriptModule::Methods() const {
  std::vector<Method> methods;
  for (const jit::Function* function : object_->type()->methods()) {
    if (!function->name().starts_with("__")) methods.push_back({object_, function->name()});
  }
  return methods;
}

absl::StatusOr<ScriptModule::Method> ScriptModule::FindMethod(std::string_view name) const {
  std::vector<std::string> names;
  for (Method& method : Methods()) {
    if (method.name() == name) return std::move(method);
    names.push_back(method.name());
  }
  return NotFound("there is no method ", Quote(name), "; the methods are: ", QuoteList(names));
}

absl::StatusOr<std::string> ScriptModule::Save() const { return Write(/*for_mobile=*/false); }

absl::StatusOr<std::string> ScriptModule::SaveForMobile() const {
  return Write(/*for_mobile=*/true);
}

absl::StatusOr<std::string> ScriptModule::Write(bool for_mobile) const {
  return CatchErrors([&]() -> absl::StatusOr<std::string> {
    const jit::Module module(DeepClone(object_).toObject());
    ReconcileClasses(*module._ivalue());
    std::ostringstream file;
    for_mobile ? module._save_for_mobile(file, extra_files_) : module.save(file, extra_files_);
    return std::move(file).str();
  });
}

jit::Function& ScriptModule::Method::function() const { return object_->type()->getMethod(name_); }

std::string ScriptModule::Method::schema() const {
  const c10::FunctionSchema& schema = function().getSchema();
  return c10::str(
      schema.cloneWithArguments({schema.arguments().begin() + 1, schema.arguments().end()}));
}

Signature ScriptModule::Method::signature() const {
  return ScriptMethod(*object_->type(), function(), {}).Describe({});
}

absl::StatusOr<Values> ScriptModule::Method::Call(const Values& inputs) const {
  const ScriptMethod method(*object_->type(), function(), {});
  const Signature signature = method.Describe({});
  for (const NamedValue& input : inputs) {
    if (FindSpec(signature.inputs, input.name) == nullptr)
      return InvalidArgument("there is no input ", Quote(input.name));
  }
  return CatchErrors([&] { return method.Call(object_, inputs); });
}

std::string ScriptModule::Method::Graph() const {
  return jit::toGraphFunction(function()).graph()->toString(/*print_source_locations=*/false);
}

absl::StatusOr<std::string> ScriptModule::Method::OptimizedGraph(const Values& inputs) const {
  return CatchErrors([&]() -> absl::StatusOr<std::string> {
    // Use a new executor: the method's own is specialised to the first inputs that it saw.
    jit::GraphExecutor executor(jit::toGraphFunction(function()).optimized_graph(), name_);
    for (size_t run = 0; run <= jit::getNumProfiledRuns(); ++run) {
      Values copies = inputs;
      for (NamedValue& input : copies) {
        if (input.tensor() != nullptr) input.value = CloneTensor(*input.tensor());
      }
      jit::Stack stack = {DeepClone(object_)};
      ABSL_RETURN_IF_ERROR(BindArguments(function().getSchema(), copies, stack));
      executor.run(stack);
    }
    const jit::GraphExecutorState state = executor.getDebugState();
    return state.execution_plans.begin()->second.graph->toString(/*print_source_locations=*/false);
  });
}

}  // namespace torchd
