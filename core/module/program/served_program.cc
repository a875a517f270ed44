#include "core/module/program/served_program.h"

#include <algorithm>
#include <array>
#include <memory>
#include <utility>
#include <vector>

#include "ATen/ops/empty.h"
#include "torch/csrc/jit/api/compilation_unit.h"

#include "core/base/json.h"
#include "core/base/text.h"
#include "core/module/graph/nodes.h"
#include "core/module/libraries.h"
#include "core/module/program/archive.h"
#include "core/module/program/inputs.h"
#include "core/module/program/translation.h"
#include "core/module/script/served_script.h"
#include "core/tensor/errors.h"
#include "core/tensor/scope.h"

namespace torchd {
namespace {

namespace jit = torch::jit;

c10::TypePtr ScriptTypeOf(const ValueSpec& spec) {
  const std::array<c10::TypePtr, 6> types = {c10::NoneType::get(), c10::TensorType::get(),
                                             c10::IntType::get(),  c10::FloatType::get(),
                                             c10::BoolType::get(), c10::StringType::get()};
  return types.at(static_cast<size_t>(spec.type));
}

// Gives an input the order in memory that the example had, which the graph's views rely on.
jit::Value* LaidOutLike(jit::Value* input, const schema::Json& example) {
  const Shape sizes = schema::SizesIn(example.at("sizes"), /*as_in_example=*/true);
  const Shape strides = schema::SizesIn(example.at("strides"), /*as_in_example=*/true);
  Shape order;  // the dimensions that have a place in memory, the outermost first
  for (int64_t i = 0; i < std::ssize(sizes); ++i) {
    if (sizes[i] > 1 && strides.at(i) > 0) order.push_back(i);
  }
  const Shape places = order;
  std::ranges::stable_sort(order, std::greater(), [&](int64_t i) { return strides[i]; });
  if (order == places) return input;
  jit::Graph& graph = *input->owningGraph();
  jit::Value* const dense = graph.insert(
      c10::aten::contiguous, {graph.insert(c10::aten::movedim, {input, order, places})});
  return graph.insert(c10::aten::movedim, {dense, places, order});
}

// Builds a TorchScript object with a program's tensors as its attributes, under their dotted names.
class ProgramBuilder {
 public:
  ProgramBuilder(const schema::Json& program, c10::Device device)
      : program_(program),
        module_(program.at("graph_module")),
        names_(CallNamesOf(program)),
        inputs_(std::make_shared<const ProgramInputs>(program, names_)),
        translation_(*graph_, ExportedOn(), device) {
    unit_->register_type(type_);
    graph_->addInput("self")->setType(type_);
    type_->addAttribute("training", c10::BoolType::get());
  }

  absl::StatusOr<ScriptSource> Build(const StateDict& tensors, const Contents& example) && {
    ScriptSource source{.as_written = true, .has_fixed_sizes = true};
    Signature& signature = source.signature.emplace(Signature{.method = "forward"});
    signature.check = [inputs = inputs_](const Values& given) { return inputs->Check(given); };
    signature.example = inputs_->ExampleFrom(example);
    AddState(tensors);
    std::vector<c10::Argument> arguments = AddInputs(signature);
    ABSL_ASSIGN_OR_RETURN(const c10::TypePtr result,
                          AddOutputs(translation_.Insert(module_.at("graph"), scope_), signature));
    RemoveUnusedConstants(*graph_);
    jit::Function* const forward =
        unit_->create_function(c10::QualifiedName(*type_->name(), "forward"), graph_);
    forward->setSchema({"forward", "", std::move(arguments), {c10::Argument("", result)}});
    type_->addMethod(forward);
    source.root = c10::ivalue::Object::create(c10::StrongTypePtr(unit_, type_), attributes_.size());
    for (size_t i = 0; i < attributes_.size(); ++i) source.root->setSlot(i, attributes_[i]);
    source.stray_weights = translation_.stray_weights();
    for (const schema::Json& call : schema::ListIn(module_.at("module_call_graph"))) {
      const auto type = translation_.classes().find(schema::TextIn(call.at("fqn")));
      source.parts.push_back(
          {call.at("fqn"), type != translation_.classes().end() ? type->second : ""});
    }
    return source;
  }

 private:
  // The device that its inputs and weights were on, if any was not on the CPU.
  c10::Device ExportedOn() const {
    for (const schema::Json& meta : module_.at("graph").at("tensor_values")) {
      if (const c10::Device device = schema::DeviceIn(meta.at("device")); !device.is_cpu())
        return device;
    }
    return c10::kCPU;
  }

  void AddState(const StateDict& tensors) {
    for (const schema::Json& spec : schema::ListIn(module_.at("signature").at("input_specs"))) {
      const auto [role, entry] = schema::Tagged(spec);
      if (role == "user_input" || role == "constant_input") continue;
      if (role == "token") {
        scope_[schema::TextIn(entry.at("arg").at("name"))] = graph_->insertConstant(at::empty({0}));
        continue;
      }
      if (role != "parameter" && role != "buffer" && role != "tensor_constant")
        schema::Refuse("an input of the kind " + Quote(role));
      const std::string& name = schema::TextIn(entry.at(role + "_name"));
      if (!tensors.contains(name)) schema::Refuse("no values for " + Quote(name));
      if (!state_.contains(name)) {
        // What is not in the state dict is a plain attribute.
        type_->addAttribute(name, c10::TensorType::get(), role == "parameter",
                            entry.value("persistent", false));
        attributes_.emplace_back(tensors.at(name));
        jit::Node* const read =
            graph_->insertNode(graph_->create(c10::prim::GetAttr, {graph_->inputs()[0]}));
        state_[name] = read->s_(c10::attr::name, name)->output();
      }
      scope_[schema::TextIn(entry.at("arg").at("name"))] = state_[name];
    }
  }

  std::vector<c10::Argument> AddInputs(Signature& signature) {
    std::vector<c10::Argument> arguments = {c10::Argument("self", type_)};
    for (const ProgramInputs::Input& input : inputs_->all()) {
      signature.inputs.push_back(input.spec);
      if (input.fixed) continue;
      arguments.emplace_back(input.spec.name, ScriptTypeOf(input.spec));
      jit::Value* const value = graph_->addInput()->setType(ScriptTypeOf(input.spec));
      scope_[input.placeholder] =
          input.spec.dtype
              ? LaidOutLike(value, module_.at("graph").at("tensor_values").at(input.placeholder))
              : value;
    }
    return arguments;
  }

  // Returns the type of the method's result, which is a named tuple.
  absl::StatusOr<c10::TypePtr> AddOutputs(const std::vector<jit::Value*>& values,
                                          Signature& signature) {
    ABSL_ASSIGN_OR_RETURN(const std::vector<Leaf> leaves,
                          ResultsOf(schema::TextIn(CallSpecsOf(program_).at("out_spec")), names_));
    std::vector<jit::Value*> results;
    std::vector<c10::TypePtr> types;
    for (size_t i = 0;
         const schema::Json& spec : schema::ListIn(module_.at("signature").at("output_specs"))) {
      const auto [role, entry] = schema::Tagged(spec);
      jit::Value* const value = values.at(i++);
      if (role == "user_output") {
        signature.outputs.push_back(
            SpecOf(leaves.at(results.size()), entry.at("arg"), module_.at("graph")));
        results.push_back(value);
        types.push_back(value->type());
      } else if (role == "buffer_mutation" || role == "parameter_mutation") {
        const schema::Json& name =
            entry.at(role == "buffer_mutation" ? "buffer_name" : "parameter_name");
        graph_->insert(c10::aten::copy_, {state_.at(name), value});
      } else if (role != "user_input_mutation" && role != "token") {
        schema::Refuse("an output of the kind " + Quote(role));
      }
    }
    graph_->registerOutput(graph_->insertNode(graph_->createTuple(results))->output());
    return c10::TupleType::createNamed(std::nullopt, NamesOf(signature.outputs, &ValueSpec::name),
                                       types);
  }

  const schema::Json& program_;
  const schema::Json& module_;
  const CallNames names_;
  const std::shared_ptr<const ProgramInputs> inputs_;
  const std::shared_ptr<jit::CompilationUnit> unit_ = std::make_shared<jit::CompilationUnit>();
  const c10::ClassTypePtr type_ =
      c10::ClassType::create("ExportedProgram", unit_, /*is_module=*/true);
  const std::shared_ptr<jit::Graph> graph_ = std::make_shared<jit::Graph>();
  Translation translation_;
  std::vector<c10::IValue> attributes_ = {false};  // the first is `training`
  std::map<std::string, jit::Value*> state_;       // by the names in the state dict
  Translation::Scope scope_;
};

// Runs `use` on the opened file, and returns any exception as a status.
template <typename Use>
std::invoke_result_t<Use, const ProgramArchive&> WithArchive(const ByteSource& file,
                                                             const Use& use) {
  const NoScope no_scope;
  const c10::InferenceMode normal_tensors(false);
  return CatchErrors([&]() -> std::invoke_result_t<Use, const ProgramArchive&> {
    try {
      ABSL_ASSIGN_OR_RETURN(const ProgramArchive archive, ProgramArchive::Open(file));
      return use(archive);
    } catch (const schema::Json::exception& error) {
      return InvalidArgument("the program is damaged: ", CauseOf(error));
    } catch (const std::out_of_range&) {
      return InvalidArgument("the program is damaged: it refers to something that it lacks");
    }
  });
}

}  // namespace

absl::StatusOr<LoadedModule> LoadProgram(const ByteSource& file, c10::Device device) {
  absl::StatusOr<LoadedModule> loaded =
      WithArchive(file, [&](const ProgramArchive& archive) -> absl::StatusOr<LoadedModule> {
        ProgramBuilder builder(archive.program(), device);
        ABSL_ASSIGN_OR_RETURN(const StateDict tensors, archive.ReadTensors(device));
        ABSL_ASSIGN_OR_RETURN(const ScriptSource source,
                              std::move(builder).Build(tensors, archive.ReadExample()));
        return ServeScript(source, device);
      });
  if (!loaded.ok()) return RewordIfLibraryIsMissing(loaded.status());
  return loaded;
}

absl::StatusOr<std::string> ExportProgram(const ByteSource& file, const StateDict* weights) {
  if (weights == nullptr) return ReadAll(file);
  return WithArchive(file,
                     [&](const ProgramArchive& archive) { return archive.WithWeights(*weights); });
}

}  // namespace torchd
