#include "core/module/aoti/served_package.h"

#include <algorithm>
#include <memory>
#include <set>
#include <utility>

#include "ATen/Context.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "c10/core/InferenceMode.h"
#include "re2/re2.h"

#include "core/base/text.h"
#include "core/module/aoti/kernel_guards.h"
#include "core/module/aoti/runner.h"
#include "core/module/aoti/size_guards.h"
#include "core/module/aoti/size_one.h"
#include "core/module/aoti/wrapper_source.h"
#include "core/module/call_spec.h"
#include "core/module/libraries.h"
#include "core/module/state_layout.h"
#include "core/tensor/errors.h"
#include "core/tensor/kind.h"
#include "core/tensor/scope.h"

namespace torchd {
namespace {

using Role = PackageConstant::Role;

struct Program {
  std::unique_ptr<Package> package;
  c10::Device device;
  WrapperFacts facts;  // the inputs have their public names
  std::vector<Leaf> arguments;
  std::vector<Leaf> outputs;
  std::set<std::string> may_be_one;
  SizeGuards size_guards;
  std::vector<Hazard> hazards;
  const KernelGuards* guards = nullptr;
};

class PackageReplica final : public Replica {
 public:
  // REQUIRES: `master` has a tensor for each of the program's constants, and outlives the replica.
  PackageReplica(const Program& program, const std::vector<at::Tensor>& master)
      : Replica(program.device),
        program_(program),
        runner_(*program.package, program.device, Bind(master)),
        written_(cloner_) {}

  bool Modified() const override { return written_.Written(); }

 private:
  PackageRunner::Constants Bind(const std::vector<at::Tensor>& master) {
    PackageRunner::Constants constants;
    for (size_t i = 0; const PackageConstant& constant : program_.facts.constants) {
      const at::Tensor& tensor = master[i++];
      at::Tensor& bound = constants[constant.variable];
      bound = constant.may_be_written ? cloner_.Clone(tensor) : tensor;
      // Trigger copy-on-write now, before the runner takes the data pointer.
      if (constant.may_be_written && bound.has_storage()) bound.mutable_data_ptr();
    }
    return constants;
  }

  absl::StatusOr<Values> Call(std::string_view /*method*/, const Values& inputs,
                              const RunHints& /*hints*/) override {
    const KindTracking hidden_in_kernels(false);
    std::vector<at::Tensor> tensors;
    for (const InputRule& rule : program_.facts.inputs) {
      const auto input = std::ranges::find(inputs, rule.name, &NamedValue::name);
      if (input == inputs.end() || input->tensor() == nullptr)
        return BadInput(rule.name, "is missing");
      tensors.push_back(*input->tensor());
    }
    ABSL_RETURN_IF_ERROR(Conform(program_.facts.inputs, program_.may_be_one, tensors));
    ABSL_RETURN_IF_ERROR(program_.size_guards.Check(inputs));
    ABSL_RETURN_IF_ERROR(program_.guards->Run([&] { tensors = runner_.run(tensors); }));
    Values outputs;
    // The results are last; updated buffers may precede them.
    auto tensor = tensors.end() - std::ssize(program_.outputs);
    for (const Leaf& leaf : program_.outputs) {
      outputs.push_back({leaf.name, tensor->defined() ? Value(*tensor) : Value()});
      ++tensor;
    }
    return outputs;
  }

  const Program& program_;
  TensorCloner cloner_;
  PackageRunner runner_;
  const WriteDetector written_;
};

absl::StatusOr<std::unique_ptr<Replica>> MakeReplica(const Program& program,
                                                     const std::vector<at::Tensor>& master) {
  const NoScope no_scope;
  std::unique_ptr<Replica> replica;
  // Folding constants runs kernels.
  ABSL_RETURN_IF_ERROR(
      program.guards->Run([&] { replica = std::make_unique<PackageReplica>(program, master); }));
  return replica;
}

std::vector<at::Tensor> CloneAll(std::vector<at::Tensor> tensors, TensorCloner& cloner) {
  for (at::Tensor& tensor : tensors) tensor = cloner.Clone(tensor);
  return tensors;
}

class PreparedPackage final : public PreparedModule {
 public:
  PreparedPackage(const Program& program, std::vector<at::Tensor> master, HeldWeights weights)
      : PreparedModule(std::move(weights)), program_(program), master_(std::move(master)) {
    // A storage's first lazy clone must not race with another.
    TensorCloner first;
    CloneAll(master_, first);
  }

  absl::StatusOr<std::unique_ptr<Replica>> Clone() const override {
    return MakeReplica(program_, master_);
  }

 private:
  const Program& program_;
  const std::vector<at::Tensor> master_;
};

std::vector<StateLayout::Entry> StateOf(const Program& program,
                                        const std::vector<at::Tensor>& constants) {
  std::vector<StateLayout::Entry> state;
  for (size_t i = 0; const PackageConstant& constant : program.facts.constants) {
    const at::Tensor& tensor = constants[i++];
    if (constant.role != Role::kOther)
      state.push_back({constant.name, tensor, constant.role == Role::kParameter});
  }
  return state;
}

class ServedPackage final : public Module {
 public:
  ServedPackage(Program program, std::vector<at::Tensor> constants,
                std::vector<std::string> warnings, StateDict& own_weights)
      : program_(std::move(program)),
        constants_(std::move(constants)),
        layout_(StateOf(program_, constants_), &own_weights),
        signatures_{{"forward", SpecsOf(program_.facts.inputs)}},
        warnings_(std::move(warnings)) {
    for (ValueSpec& input : signatures_[0].inputs)
      input.call_path = std::ranges::find(program_.arguments, input.name, &Leaf::name)->path;
    for (const Leaf& leaf : program_.outputs)
      signatures_[0].outputs.push_back({.name = leaf.name, .call_path = leaf.path});
    const auto is_frozen = [](const PackageConstant& constant) {
      return absl::StrContains(constant.variable, "_frozen_param");
    };
    if (std::ranges::any_of(program_.facts.constants, is_frozen))
      layout_.MarkFixed("it was compiled with freezing, which folds them into other constants");
    // If one small parameter was not inlined, none was. Buffers prove nothing: writes keep them.
    StateSpec& spec = layout_.spec();
    spec.is_compiled = spec.has_fixed_sizes = true;
    spec.may_inline =
        !program_.facts.folds && std::ranges::none_of(spec.tensors, [](const TensorSpec& tensor) {
          return tensor.is_parameter && IsInlinable(tensor.type.shape);
        });
  }

  const StateLayout& layout() const override { return layout_; }
  const std::vector<Signature>& signatures() const override { return signatures_; }
  const std::vector<std::string>& warnings() const override { return warnings_; }
  std::vector<Hazard> hazards() const override { return program_.hazards; }

  // A package keeps no module tree, so this rebuilds one from the tensors' names.
  absl::StatusOr<Inspection> Inspect() const override {
    Inspection inspection{{{"", "AOTInductor package"}}, {{"forward", Describe(signatures_[0])}}};
    std::set<std::vector<std::string>> paths;
    for (const TensorSpec& tensor : layout_.spec().tensors) {
      std::vector<std::string> path = absl::StrSplit(tensor.name, '.');
      for (path.pop_back(); !path.empty(); path.pop_back()) paths.insert(path);
    }
    for (const auto& path : paths) inspection.parts.push_back({absl::StrJoin(path, ".")});
    return inspection;
  }

  absl::StatusOr<std::unique_ptr<PreparedModule>> Prepare(WeightReader& weights) const override {
    return CatchErrors([&]() -> absl::StatusOr<std::unique_ptr<PreparedModule>> {
      TensorCloner cloner;
      HeldWeights held;
      ABSL_RETURN_IF_ERROR(held.HoldAll(weights, cloner));
      return std::make_unique<PreparedPackage>(program_, CloneAll(constants_, cloner),
                                               std::move(held));
    });
  }

 private:
  const Program program_;
  const std::vector<at::Tensor> constants_;
  StateLayout layout_;
  std::vector<Signature> signatures_;
  const std::vector<std::string> warnings_;
};

// Gives the inputs their public names, and returns the names that are left over. Non-tensor
// arguments are in the call spec but not in the code. Gaps in the code's names ("arg3_1") show
// where they are; the rest are assumed to come last. A wrong guess makes requests fail, because
// they send a tensor under a leftover name.
std::vector<std::string> NameInputs(const std::vector<Leaf>& names,
                                    std::vector<InputRule>& inputs) {
  size_t first = 0;
  size_t next = 0;
  for (InputRule& input : inputs) {
    size_t number = 0;
    const bool is_numbered =
        names.size() > inputs.size() && RE2::FullMatch(input.name, R"(arg(\d+)_1)", &number);
    if (next == 0) first = number;
    if (is_numbered) next = std::max(next, number - first);
    input.name = names.at(next++).name;
  }
  std::vector<std::string> rest;
  while (next < names.size()) rest.push_back(names[next++].name);
  return rest;
}

absl::StatusOr<std::vector<at::Tensor>> CopyConstants(const PackageRunner& runner,
                                                      const WrapperFacts& facts) {
  auto own = runner.extract_constants_map(/*use_inactive=*/false);
  std::vector<at::Tensor> constants;
  for (const PackageConstant& constant : facts.constants) {
    const auto found = own.extract(constant.name);
    if (found.empty()) {
      return InvalidArgument("the package's library has no value for ", Quote(constant.name),
                             "; compile it with its weights inside, as is the default");
    }
    // The runner owns the memory, which cannot be shared, so this is a real copy.
    constants.push_back(TensorCloner().Clone(found.mapped()));
  }
  return constants;
}

void AllowSizeOne(Program& program, const std::vector<at::Tensor>& constants,
                  std::vector<std::string>& warnings) {
  for (const auto& [symbol, size] : SmallestSizes(program.facts.inputs))
    program.may_be_one.insert(symbol);
  const auto run = [&](const Values& inputs) -> absl::StatusOr<Values> {
    ABSL_ASSIGN_OR_RETURN(const auto replica, MakeReplica(program, constants));
    const c10::InferenceMode inference;
    return replica->Run("forward", inputs);
  };
  program.may_be_one = SymbolsThatMayBeOne(program.facts.inputs, program.size_guards, run);
  for (const InputRule& input : program.facts.inputs) {
    if (input.dimensions.empty() || input.dimensions[0].least != kAssumedLeast ||
        std::ranges::includes(program.may_be_one, input.dimensions[0].size.symbols)) {
      continue;
    }
    warnings.push_back(absl::StrCat("input ", Quote(input.name),
                                    " needs at least 2 rows: the package was compiled for that, "
                                    "and answers differently for 1"));
  }
}

std::vector<Hazard> HazardsOf(const Program& program) {
  using enum Hazard::Kind;
  std::vector<Hazard> hazards;
  const WrapperFacts& facts = program.facts;
  if (!facts.training_operator.empty()) {
    hazards.push_back(
        {kTrainMode, absl::StrCat("the package runs ", facts.training_operator,
                                  " in train mode; call eval() before you export it")});
  }
  if (!program.guards->covers_parallel_kernels()) {
    hazards.push_back({kUncheckedInputs,
                       "a bad index or a zero divisor would end the daemon; compile the package "
                       "with GCC, or with inductor_configs={\"cpp.threads\": 1}"});
  }
  if (facts.has_unordered_strides) {
    hazards.push_back({kUncheckedInputs,
                       "torchd cannot tell which inputs are safe for this package, as it does not "
                       "state an input's layout; if the model returns a view of an input, clone() "
                       "it, and compile with PyTorch 2.14 or later"});
  }
  // Export turns a bound on a multiple of one size into that size's range, which is checked.
  const size_t sizes = SmallestSizes(facts.inputs).size();
  if (!program.package->guards() &&
      (sizes > 1 || (sizes == 1 && (facts.has_nonlinear_sizes ||
                                    MultipliesSizes(program.package->ReadKernelSource()))))) {
    hazards.push_back(
        {kUncheckedInputs,
         "a package can assume more about its dynamic sizes than it records, and "
         "read outside its tensors; export it with torchd.export, which records that"});
  }
  return hazards;
}

absl::StatusOr<LoadedModule> Load(const ByteSource& file, c10::Device device) {
  // A package allocates its own memory, so nothing else may have started LibTorch's allocator.
  if (device.is_cuda()) at::globalContext().lazyInitDevice(device.type());
  Program program{.device = device};
  ABSL_ASSIGN_OR_RETURN(program.package, Package::Unpack(file, device));
  ABSL_ASSIGN_OR_RETURN(const std::string source, program.package->ReadWrapperSource());
  ABSL_ASSIGN_OR_RETURN(program.facts, ReadWrapperSource(source));
  ABSL_ASSIGN_OR_RETURN(program.guards, KernelGuards::For(program.package->library()));
  std::vector<std::string> warnings;
  ABSL_ASSIGN_OR_RETURN(program.size_guards,
                        SizeGuards::Parse(program.package->guards().value_or("[]")));
  program.hazards = HazardsOf(program);
  std::vector<at::Tensor> constants;
  std::vector<std::string> call_spec;
  {
    PackageRunner runner(*program.package, device);
    call_spec = runner.get_call_spec();
    ABSL_ASSIGN_OR_RETURN(constants, CopyConstants(runner, program.facts));
  }
  ABSL_ASSIGN_OR_RETURN(program.arguments, ArgumentsOf(call_spec.at(0)));
  ABSL_ASSIGN_OR_RETURN(program.outputs, ResultsOf(call_spec.at(1)));
  if (program.outputs.size() > program.facts.output_count)
    return InvalidArgument("the package's call spec has more results than its code");
  if (const auto rest = NameInputs(program.arguments, program.facts.inputs); !rest.empty()) {
    warnings.push_back(
        absl::StrCat("some arguments are no tensors, and the package does not say which; they are "
                     "taken to be the last: ",
                     QuoteList(rest)));
  }
  AllowSizeOne(program, constants, warnings);
  LoadedModule loaded;
  loaded.module = std::make_shared<ServedPackage>(std::move(program), std::move(constants),
                                                  std::move(warnings), loaded.own_weights);
  return loaded;
}

}  // namespace

absl::StatusOr<LoadedModule> LoadPackage(const ByteSource& file, c10::Device device) {
  const NoScope no_scope;
  const c10::InferenceMode normal_tensors(false);
  absl::StatusOr<LoadedModule> loaded = CatchErrors([&] { return Load(file, device); });
  if (!loaded.ok()) return RewordIfLibraryIsMissing(loaded.status());
  return loaded;
}

}  // namespace torchd
