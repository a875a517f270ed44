#include "core/module/eager/served_eager.h"

#include <algorithm>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "c10/core/InferenceMode.h"

#include "core/base/text.h"
#include "core/module/eager/fused.h"
#include "core/module/eager/hollow.h"
#include "core/module/eager/snapshot.h"
#include "core/tensor/errors.h"
#include "core/tensor/scope.h"

namespace torchd {
namespace {

struct Recipe {
  const Architecture* architecture;
  Options options;
  c10::Device device;

  ModuleBuilder builder() const {
    return [this] { return architecture->build(options); };
  }
};

EagerSnapshot CloneState(EagerSnapshot snapshot, TensorCloner& cloner) {
  for (StateLayout::Entry& entry : snapshot.state) entry.tensor = cloner.Clone(entry.tensor);
  return snapshot;
}

class EagerReplica final : public Replica {
 public:
  EagerReplica(const Recipe& recipe, std::shared_ptr<torch::nn::Module> module,
               const TensorCloner& cloner)
      : Replica(recipe.device),
        architecture_(*recipe.architecture),
        module_(std::move(module)),
        tensors_(cloner) {}

  // A change to a plain C++ member cannot be detected, so assume one unless the class is stateless.
  bool Modified() const override {
    return (has_run_ && !architecture_.stateless) || tensors_.Written();
  }

 private:
  absl::StatusOr<Values> Call(std::string_view /*method*/, const Values& inputs,
                              const RunHints& hints) override {
    has_run_ = true;
    if (auto* const hinted = dynamic_cast<TakesHints*>(module_.get()))
      return hinted->Forward(inputs, hints);
    return architecture_.forward(*module_, inputs);
  }

  const Architecture& architecture_;
  const std::shared_ptr<torch::nn::Module> module_;
  const WriteDetector tensors_;
  bool has_run_ = false;
};

class PreparedEager final : public PreparedModule {
 public:
  // `packed` has the index in BuiltIn::fused of each layer in `weights`.
  PreparedEager(const Recipe& recipe, EagerSnapshot master, HeldWeights weights,
                std::vector<size_t> packed = {})
      : PreparedModule(std::move(weights)),
        recipe_(recipe),
        master_(std::move(master)),
        packed_(std::move(packed)) {
    // A storage's first lazy clone must not race with another.
    TensorCloner first;
    CloneState(master_, first);
  }

  absl::StatusOr<std::unique_ptr<Replica>> Clone() const override {
    return CatchErrors([&]() -> absl::StatusOr<std::unique_ptr<Replica>> {
      TensorCloner cloner;
      ABSL_ASSIGN_OR_RETURN(auto module, Restore(master_, recipe_.builder(), cloner));
      for (size_t i = 0; i < packed_.size(); ++i)
        dynamic_cast<BuiltIn&>(*module).fused[packed_[i]].Use(weights().layers[i]);
      return std::make_unique<EagerReplica>(recipe_, std::move(module), cloner);
    });
  }

 private:
  const Recipe& recipe_;
  const EagerSnapshot master_;
  const std::vector<size_t> packed_;
};

// Packs the fused layers of a built-in module. `slotted` is the module's prototype, on `slots`.
absl::StatusOr<std::unique_ptr<Blueprint>> PlanBuiltIn(const Recipe& recipe,
                                                       const StateLayout& layout,
                                                       EagerSnapshot slotted, Slots slots) {
  const std::shared_ptr<torch::nn::Module> module = BuildHollow(recipe.builder());
  const auto* const built_in = dynamic_cast<const BuiltIn*>(module.get());
  if (built_in == nullptr) return Unimplemented("its code is a library's own");
  absl::flat_hash_map<const c10::TensorImpl*, at::Tensor*> in_state;
  for (size_t i = 0; const StateLayout::Entry& entry : SnapshotOf(*module).state)
    in_state[entry.tensor.unsafeGetTensorImpl()] = &slotted.state[i++].tensor;

  std::vector<LayerRecipe> layers;
  std::vector<size_t> packed;
  for (size_t i = 0; i < built_in->fused.size(); ++i) {
    LayerRecipe layer = built_in->fused[i].Recipe();
    std::vector<at::Tensor*> taken;
    for (at::Tensor* tensor : layer.tensors())
      *tensor = *taken.emplace_back(in_state.at(tensor->unsafeGetTensorImpl()));
    if (!layer.CanPack()) continue;
    for (at::Tensor* tensor : taken) *tensor = at::empty({0});
    layers.push_back(std::move(layer));
    packed.push_back(i);
  }

  std::vector<at::Tensor> state;
  state.reserve(slotted.state.size());
  for (const StateLayout::Entry& entry : slotted.state) state.push_back(entry.tensor);
  return std::make_unique<Blueprint>(
      layout, std::move(slots), std::move(layers), state,
      [&recipe, slotted, packed](TensorCloner& cloner, HeldWeights weights) {
        return std::make_unique<PreparedEager>(recipe, CloneState(slotted, cloner),
                                               std::move(weights), packed);
      });
}

class ServedEager final : public Module {
 public:
  ServedEager(Recipe recipe, EagerSnapshot prototype, Description description, Padding padding)
      : recipe_(std::move(recipe)),
        prototype_(std::move(prototype)),
        layout_(prototype_.state, nullptr),
        signatures_{{.method = "forward",
                     .inputs = std::move(description.inputs),
                     .outputs = std::move(description.outputs),
                     .has_independent_rows = description.has_independent_rows}},
        warnings_(std::move(description.warnings)),
        padding_(std::move(padding)) {
    layout_.spec().unused = std::move(description.unused_tensors);
    layout_.spec().aliases = std::move(description.aliases);
    std::map<std::string, std::string> classes;
    for (const EagerSnapshot::Part& part : prototype_.parts) classes[part.path] = part.type;
    layout_.NoteLayers(classes);
  }

  const StateLayout& layout() const override { return layout_; }
  const std::vector<Signature>& signatures() const override { return signatures_; }
  const std::vector<std::string>& warnings() const override { return warnings_; }
  Padding padding() const override { return padding_; }

  absl::StatusOr<Inspection> Inspect() const override {
    Inspection inspection{.methods = {{"forward", Describe(signatures_[0])}}};
    for (const EagerSnapshot::Part& part : prototype_.parts)
      inspection.parts.push_back({part.path, part.type});
    return inspection;
  }

  absl::StatusOr<std::unique_ptr<PreparedModule>> Prepare(WeightReader& weights) const override {
    return CatchErrors([&]() -> absl::StatusOr<std::unique_ptr<PreparedModule>> {
      TensorCloner cloner;
      HeldWeights held;
      ABSL_RETURN_IF_ERROR(held.HoldAll(weights, cloner));
      return std::make_unique<PreparedEager>(recipe_, CloneState(prototype_, cloner),
                                             std::move(held));
    });
  }

  absl::StatusOr<std::unique_ptr<Blueprint>> Optimize(WeightReader& weights) const override {
    return CatchErrors([&]() -> absl::StatusOr<std::unique_ptr<Blueprint>> {
      TensorCloner cloner;
      ABSL_ASSIGN_OR_RETURN(Slots slots, Slots::Create(weights, {}, cloner));
      return PlanBuiltIn(recipe_, layout_, CloneState(prototype_, cloner), std::move(slots));
    });
  }

  // REQUIRES: the module has no parameters.
  StateDict OwnBuffers() const {
    StateDict buffers;
    TensorCloner cloner;
    for (const StateLayout::Entry& entry : prototype_.state)
      buffers[entry.name] = cloner.Clone(entry.tensor);
    return buffers;
  }

 private:
  const Recipe recipe_;
  const EagerSnapshot prototype_;
  StateLayout layout_;
  const std::vector<Signature> signatures_;
  const std::vector<std::string> warnings_;
  const Padding padding_;
};

}  // namespace

absl::StatusOr<LoadedModule> BuildEagerModule(const Architecture& architecture,
                                              std::string_view name, const Options& options,
                                              c10::Device device) {
  const NoScope no_scope;
  const c10::InferenceMode normal_tensors(false);
  Recipe recipe{&architecture, options, device};
  const std::shared_ptr<torch::nn::Module> prototype = BuildHollow(recipe.builder());
  if (const std::vector<std::string> unknown = options.UnknownKeys(); !unknown.empty())
    return InvalidArgument("the architecture ", Quote(name), " has no option ", QuoteList(unknown));
  Description description = architecture.describe(*prototype);
  EagerSnapshot snapshot = SnapshotOf(*prototype);
  for (EagerSnapshot::Part& part : snapshot.parts) part.training = false;
  for (StateLayout::Entry& entry : snapshot.state)
    entry.optional = MatchesAny(description.optional_tensors, entry.name);
  TensorCloner to_device(device);
  const auto* const built_in = dynamic_cast<const BuiltIn*>(prototype.get());
  const auto module = std::make_shared<ServedEager>(
      std::move(recipe), CloneState(std::move(snapshot), to_device), std::move(description),
      built_in != nullptr ? built_in->padding : Padding());
  return LoadedModule{module,
                      module->state_spec().needs_checkpoint ? StateDict() : module->OwnBuffers()};
}

}  // namespace torchd
