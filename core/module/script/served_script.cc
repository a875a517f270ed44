#include "core/module/script/served_script.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "ATen/core/class_type.h"
#include "ATen/core/function.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "c10/core/GradMode.h"

#include "core/base/text.h"
#include "core/module/script/archive.h"
#include "core/module/script/graph_review.h"
#include "core/module/script/method.h"
#include "core/module/script/object_clone.h"
#include "core/module/script/prepared_script.h"
#include "core/module/script/script_module.h"
#include "core/module/script/script_state.h"
#include "core/module/script/stray_weights.h"
#include "core/tensor/errors.h"
#include "core/tensor/scope.h"

namespace torchd {
namespace {

using c10::IValue;

class ServedScript final : public Module {
 public:
  ServedScript(ScriptModule prototype, const ScriptSource& source, c10::Device device,
               StateDict& own_weights)
      : prototype_(std::move(prototype)),
        parts_(source.parts),
        layout_(LayOutScriptState(*source.root, own_weights)),
        device_(device) {
    const c10::ClassType& type = *source.root->type();
    StateReads reads(source.root);
    GraphFacts of_hooks;
    for (const auto& hooks : {type.getForwardPreHooks(), type.getForwardHooks()}) {
      for (torch::jit::Function* hook : hooks) {
        const GraphFacts facts = ReviewGraph(*hook, reads);
        of_hooks.has_hidden_writes |= facts.has_hidden_writes;
        if (of_hooks.mixes_rows.empty()) of_hooks.mixes_rows = facts.mixes_rows;
      }
    }
    for (const ScriptModule::Method& method : prototype_.Methods()) {
      torch::jit::Function& function = type.getMethod(method.name());

      GraphFacts facts = ReviewGraph(function, reads);
      if (facts.mixes_rows.empty()) facts.mixes_rows = of_hooks.mixes_rows;
      // Some training-only layers, such as stochastic depth, show in a trace only as random
      // numbers.
      if (source.was_training && !source.traced_inputs.empty() && facts.fixed_training.empty())
        std::swap(facts.fixed_training, facts.draws);
      methods_.push_back({type,
                          function,
                          {.autograd = facts.differentiates,
                           .forks = facts.forks,
                           .as_written = source.as_written || facts.has_hidden_writes ||
                                         of_hooks.has_hidden_writes}});
      signatures_.push_back(source.signature
                                ? *source.signature
                                : methods_.back().Describe(method.name() == "forward"
                                                               ? source.traced_inputs
                                                               : std::vector<IValue>()));
      methods_.back().set_check(signatures_.back().check);
      Note(facts, signatures_.back());
    }
    reads.MarkFixedTensors(own_weights, layout_.spec());
    std::map<std::string, std::string> classes;
    for (const auto& [path, class_name] : parts_) classes[path] = class_name;
    layout_.spec().has_fixed_sizes = source.has_fixed_sizes;
    layout_.NoteLayers(classes);
    for (TensorSpec& tensor : layout_.spec().tensors) {
      if (tensor.linear != LinearWeight::kNone && source.stray_weights.contains(tensor.name))
        tensor.linear = LinearWeight::kAlsoUsedElsewhere;
    }
  }

  const StateLayout& layout() const override { return layout_; }
  const std::vector<Signature>& signatures() const override { return signatures_; }
  const std::vector<std::string>& warnings() const override { return warnings_; }
  std::vector<Hazard> hazards() const override { return hazards_; }

  absl::StatusOr<Inspection> Inspect() const override {
    return CatchErrors([&]() -> absl::StatusOr<Inspection> {
      Inspection inspection{parts_};
      for (const ScriptModule::Method& method : prototype_.Methods())
        inspection.methods.push_back({method.name(), method.schema(), method.Graph()});
      return inspection;
    });
  }

  absl::StatusOr<std::unique_ptr<PreparedModule>> Prepare(WeightReader& weights) const override {
    return CatchErrors([&]() -> absl::StatusOr<std::unique_ptr<PreparedModule>> {
      TensorCloner tensors;
      HeldWeights held;
      ABSL_RETURN_IF_ERROR(held.HoldAll(weights, tensors));
      return PrepareScript(ObjectCloner(tensors).Clone(prototype_.value()), methods_, device_,
                           std::move(held));
    });
  }

  absl::StatusOr<std::unique_ptr<Blueprint>> Optimize(WeightReader& weights) const override {
    return OptimizeScript(prototype_.value(), methods_, weights);
  }

 private:
  void Note(const GraphFacts& facts, Signature& signature) {
    const std::string name = absl::StrCat("method ", Quote(signature.method));
    if (!signature.unsupported_reason.empty())
      warnings_.push_back(absl::StrCat(name, " cannot be called: ", signature.unsupported_reason));
    if (!facts.fixed_training.empty()) {
      warnings_.push_back(absl::StrCat(
          name, " runs ", facts.fixed_training, " in train mode, so its answers are ",
          absl::StrContains(facts.fixed_training, "norm") ? "not eval mode's" : "random",
          "; call eval() before you trace or export it"));
      hazards_.push_back({Hazard::Kind::kTrainMode, warnings_.back()});
    }
    if (!facts.draws.empty())
      warnings_.push_back(absl::StrCat(name, " runs ", facts.draws, ", so its answers are random"));
    signature.mixes_rows_by = facts.mixes_rows;
  }

  const ScriptModule prototype_;
  const std::vector<Inspection::Part> parts_;
  StateLayout layout_;
  const c10::Device device_;
  std::vector<ScriptMethod> methods_;
  std::vector<Signature> signatures_;
  std::vector<std::string> warnings_;
  std::vector<Hazard> hazards_;
};

}  // namespace

absl::StatusOr<LoadedModule> ServeScript(const ScriptSource& source, c10::Device device) {
  ABSL_ASSIGN_OR_RETURN(ScriptModule prototype, ScriptModule::FromValue(source.root));
  DeepClone(source.root);  // makes it safe to share
  LoadedModule loaded;
  loaded.module =
      std::make_shared<ServedScript>(std::move(prototype), source, device, loaded.own_weights);
  return loaded;
}

absl::StatusOr<LoadedModule> LoadScriptModule(const ByteSource& file, c10::Device device) {
  const NoScope no_scope;
  ABSL_ASSIGN_OR_RETURN(const ScriptArchive archive, ReadScriptArchive(file, device));
  ABSL_ASSIGN_OR_RETURN(const ScriptModule module, ScriptModule::FromValue(archive.root));
  ScriptSource source{.root = archive.root,
                      .parts = {{"", module.type_name()}},
                      .traced_inputs = archive.traced_inputs,
                      .was_training = module.is_training()};
  module.Eval();
  for (const auto& [path, child] : module.Children(ScriptModule::Depth::kRecursive))
    source.parts.push_back({path, child.type_name()});
  return CatchErrors([&] {
    for (const ScriptModule::Method& method : module.Methods())
      AddStrayWeights(archive.root->type()->getMethod(method.name()), source.stray_weights);
    return ServeScript(source, device);
  });
}

absl::StatusOr<std::string> ExportScriptModule(const ByteSource& file, const StateDict* weights) {
  ABSL_ASSIGN_OR_RETURN(ScriptModule module, ScriptModule::Load(file));
  module.Eval();
  if (weights != nullptr) {
    ABSL_ASSIGN_OR_RETURN(module, module.CloneWith(*weights, /*may_grow=*/true));
  }
  return module.Save();
}

}  // namespace torchd
