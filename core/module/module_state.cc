#include "core/module/module_state.h"

#include <algorithm>
#include <span>
#include <utility>

#include "c10/core/GradMode.h"

#include "core/base/status.h"
#include "core/checkpoint/choice.h"
#include "core/checkpoint/declared_ties.h"
#include "core/checkpoint/open.h"
#include "core/checkpoint/weights.h"
#include "core/module/eager/snapshot.h"
#include "core/module/script/script_module.h"
#include "core/module/script/script_state.h"
#include "core/tensor/errors.h"
#include "core/tensor/scope.h"

namespace torchd {
namespace {

using Entries = std::vector<StateLayout::Entry>;
using Loaded = ModuleState::Loaded;
using LoadOptions = ModuleState::LoadOptions;

// The module's new tensors, tied like its current ones. With kCopy, a tensor that keeps its values
// is left undefined. May throw.
absl::StatusOr<std::vector<at::Tensor>> NewState(Entries prototype, const std::string& fixed_reason,
                                                 const Contents& contents,
                                                 const LoadOptions& options, Loaded& loaded) {
  TensorCloner apart;
  for (StateLayout::Entry& entry : prototype) entry.tensor = apart.Clone(entry.tensor);
  StateDict own;
  StateLayout layout(prototype, &own);
  if (!fixed_reason.empty()) layout.MarkFixed(fixed_reason);
  ABSL_ASSIGN_OR_RETURN(const StateSpec spec, WithDeclaredTies(layout.spec(), options.fit));
  ABSL_ASSIGN_OR_RETURN(const Fit fit, FitCheckpoint(spec, contents, options.fit));
  ABSL_ASSIGN_OR_RETURN(const Contents dict, DictFor(spec, contents, fit));
  loaded = {dict.metadata, fit.notes};
  ABSL_ASSIGN_OR_RETURN(Contents fitted, Fitted(spec, fit, dict));
  ABSL_RETURN_IF_ERROR(MergeDeclaredTies(layout.spec(), options.fit, fitted));
  ABSL_ASSIGN_OR_RETURN(StateDict weights,
                        ReadFitted(std::move(fitted), options.kinds ? &*options.kinds : nullptr));
  if (!options.fit.allow_non_finite) {
    ABSL_RETURN_IF_ERROR(CheckFinite(FindNonFinite(weights), spec, {}));
  }

  const auto is_given = [&](const std::string& name) { return weights.contains(name); };
  StateDict kept;
  for (const TensorSpec& tensor : layout.spec().tensors) {
    if (!is_given(tensor.name) && std::ranges::none_of(tensor.filled_by, is_given))
      kept[tensor.name] = own[tensor.name];
  }
  weights.insert(kept.begin(), kept.end());
  const bool adopts = options.mode == ModuleState::Mode::kAdopt;
  TensorCloner bound;
  ABSL_RETURN_IF_ERROR(layout.Bind(weights, bound, /*may_grow=*/adopts));
  TensorCloner moved = options.device ? TensorCloner(*options.device) : TensorCloner();
  std::vector<at::Tensor> state;
  state.reserve(prototype.size());
  for (const StateLayout::Entry& entry : prototype) {
    const bool is_needed = adopts || !kept.contains(entry.name);
    state.push_back(is_needed ? moved.Clone(bound.Clone(entry.tensor)) : at::Tensor());
  }
  return state;
}

absl::StatusOr<Loaded> LoadInto(const Entries& entries, const std::string& fixed_reason,
                                std::span<const NamedBytes> files, const LoadOptions& options) {
  if (options.device && options.mode != ModuleState::Mode::kAdopt)
    return InvalidArgument("a copy stays on the module's device; adopt to choose one");
  ABSL_ASSIGN_OR_RETURN(const Contents contents, OpenCheckpoint(files));
  return CatchErrors([&]() -> absl::StatusOr<Loaded> {
    const NoScope no_scope;
    const c10::NoGradGuard no_grad;
    Loaded loaded;
    ABSL_ASSIGN_OR_RETURN(const std::vector<at::Tensor> state,
                          NewState(entries, fixed_reason, contents, options, loaded));
    TensorCloner adopter;
    for (size_t i = 0; i < state.size(); ++i) {
      const at::Tensor& target = entries[i].tensor;
      if (options.mode == ModuleState::Mode::kAdopt) {
        adopter.CloneInto(state[i], target);
      } else if (state[i].defined()) {
        CopyInto(target, state[i]);
        CopyKind(state[i], target);
      }
    }
    return loaded;
  });
}

}  // namespace

ModuleState::ModuleState(const torch::nn::Module& module) : entries_(SnapshotOf(module).state) {}

ModuleState::ModuleState(const ScriptModule& module)
    : entries_(ScriptStateOf(module.value().toObjectRef(), /*recursive=*/true)),
      fixed_reason_(WhyFixed(module.value().toObjectRef())) {}

absl::StatusOr<Tree> ModuleState::AsTree() const {
  if (!fixed_reason_.empty())
    return FailedPrecondition("the module has no state dict to save: ", fixed_reason_);
  Tree::Dict dict;
  dict.reserve(entries_.size());
  for (const StateLayout::Entry& entry : entries_) dict.push_back({entry.name, {entry.tensor}});
  return Tree{std::move(dict)};
}

absl::Status ModuleState::Save(const std::filesystem::path& file, const Metadata& metadata) const {
  ABSL_ASSIGN_OR_RETURN(const Tree tree, AsTree());
  return SaveTree(tree, file, metadata);
}

absl::StatusOr<std::string> ModuleState::SaveToBytes(const Metadata& metadata) const {
  ABSL_ASSIGN_OR_RETURN(const Tree tree, AsTree());
  return SaveTreeToBytes(tree, metadata);
}

absl::StatusOr<Loaded> ModuleState::Load(const std::filesystem::path& path,
                                         const LoadOptions& options) const {
  ABSL_ASSIGN_OR_RETURN(const std::vector<NamedBytes> files, OpenCheckpointFiles(path));
  return LoadInto(entries_, fixed_reason_, files, options);
}

absl::StatusOr<Loaded> ModuleState::LoadFromBytes(std::string bytes,
                                                  const LoadOptions& options) const {
  const NamedBytes file{"the checkpoint", StringSource(std::move(bytes))};
  return LoadInto(entries_, fixed_reason_, {&file, 1}, options);
}

}  // namespace torchd
