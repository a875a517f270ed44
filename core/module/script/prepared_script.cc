#include "core/module/script/prepared_script.h"

#include <algorithm>
#include <set>
#include <utility>

#include "core/base/text.h"
#include "core/module/graph/freeze.h"
#include "core/module/graph/own_operators.h"
#include "core/module/graph/packed_nodes.h"
#include "core/module/graph/packing.h"
#include "core/module/script/object_clone.h"
#include "core/tensor/errors.h"

namespace torchd {
namespace {

using c10::IValue;
using Methods = std::vector<ScriptMethod>;

class ScriptReplica final : public Replica {
 public:
  ScriptReplica(IValue root, const Methods& methods, const HeldWeights& weights, c10::Device device,
                const TensorCloner& tensors, const ObjectCloner& objects)
      : Replica(device),
        root_(std::move(root)),
        methods_(methods),
        weights_(weights),
        tensors_(tensors),
        objects_(objects) {}

  bool Modified() const override { return objects_.Changed() || tensors_.Written(); }

 private:
  absl::StatusOr<Values> Call(std::string_view method, const Values& inputs,
                              const RunHints& /*hints*/) override {
    const auto found = std::ranges::find(methods_, method, &ScriptMethod::name);
    if (found == methods_.end()) return NotFound("no method ", Quote(method));
    const UsingLayers layers(weights_.layers);
    return found->Call(root_, inputs);
  }

  const IValue root_;
  const Methods& methods_;
  const HeldWeights& weights_;
  const WriteDetector tensors_;
  const ObjectWatcher objects_;
};

class PreparedScript final : public PreparedModule {
 public:
  PreparedScript(IValue master, Methods methods, c10::Device device, HeldWeights weights)
      : PreparedModule(std::move(weights)),
        master_(std::move(master)),
        methods_(std::move(methods)),
        device_(device) {
    DeepClone(master_);  // makes it safe to share
  }

  absl::StatusOr<std::unique_ptr<Replica>> Clone() const override {
    return CatchErrors([&]() -> absl::StatusOr<std::unique_ptr<Replica>> {
      TensorCloner tensors;
      ObjectCloner objects(tensors);
      IValue root = objects.Clone(master_);
      return std::make_unique<ScriptReplica>(std::move(root), methods_, weights(), device_, tensors,
                                             objects);
    });
  }

 private:
  const IValue master_;
  const Methods methods_;
  const c10::Device device_;
};

struct FrozenScript {
  Slots slots;
  std::vector<FrozenMethod> methods;
};

absl::StatusOr<FrozenScript> FreezeOnSlots(const IValue& prototype, const Methods& methods,
                                           WeightReader& weights, const std::set<size_t>& pinned) {
  TensorCloner tensors;
  ABSL_ASSIGN_OR_RETURN(Slots slots, Slots::Create(weights, pinned, tensors));
  const IValue module = ObjectCloner(tensors).Clone(prototype);
  std::vector<FrozenMethod> frozen(methods.size());
  for (size_t i = 0; i < methods.size(); ++i)
    ABSL_RETURN_IF_ERROR(frozen[i].Freeze(methods[i].function(), module));
  return FrozenScript{std::move(slots), std::move(frozen)};
}

// The hollow slots that kept code from being folded, such as the two tensors of a weight norm.
std::set<size_t> SlotsToPin(const FrozenScript& frozen) {
  StorageSet needed;
  for (const FrozenMethod& method : frozen.methods)
    needed.merge(ConstantsThatMatter(*method.graph()));
  std::set<size_t> groups;
  for (size_t group = 0; const c10::Storage& slot : frozen.slots.storages()) {
    if (needed.contains(slot.unsafeGetStorageImpl())) groups.insert(group);
    ++group;
  }
  return groups;
}

absl::StatusOr<std::unique_ptr<Blueprint>> PlanScript(FrozenScript frozen, const Methods& methods,
                                                      const StateLayout& layout) {
  std::vector<LayerRecipe> layers = ExtractLayers(frozen.methods);
  if (layers.empty()) {
    return Unimplemented(
        "it has no F32 linear layer or convolution to pack, or none that can safely be");
  }
  Methods optimized;
  std::vector<IValue> states;
  for (size_t i = 0; i < methods.size(); ++i) {
    UseOwnOperators(*frozen.methods[i].graph());
    states.push_back(frozen.methods[i].TakeState(i));
    optimized.push_back(methods[i].WithCode(frozen.methods[i].graph()));
  }
  // The methods take this in place of `self`.
  const IValue state = c10::ivalue::Tuple::create(std::move(states));

  TensorCloner finder;  // a clone shows which tensors the state has, however deep they lie
  for (const c10::Storage& slot : frozen.slots.storages()) finder.Substitute(slot, slot);
  ObjectCloner(finder).Clone(state);
  return std::make_unique<Blueprint>(
      layout, std::move(frozen.slots), std::move(layers), finder.sources(),
      [state, optimized](TensorCloner& cloner, HeldWeights weights) {
        return PrepareScript(ObjectCloner(cloner).Clone(state), optimized, c10::kCPU,
                             std::move(weights));
      });
}

}  // namespace

std::unique_ptr<PreparedModule> PrepareScript(IValue master, Methods methods, c10::Device device,
                                              HeldWeights weights) {
  return std::make_unique<PreparedScript>(std::move(master), std::move(methods), device,
                                          std::move(weights));
}

absl::StatusOr<std::unique_ptr<Blueprint>> OptimizeScript(const IValue& prototype,
                                                          const Methods& methods,
                                                          WeightReader& weights) {
  if (!std::ranges::all_of(methods, &ScriptMethod::is_self_contained))
    return Unimplemented("it has hooks, or calls autograd");
  const c10::NoGradGuard no_grad;
  const auto plan = [&](std::set<size_t> pinned) {
    return CatchErrors([&]() -> absl::StatusOr<std::unique_ptr<Blueprint>> {
      ABSL_ASSIGN_OR_RETURN(FrozenScript frozen,
                            FreezeOnSlots(prototype, methods, weights, pinned));
      const size_t count = pinned.size();
      pinned.merge(SlotsToPin(frozen));
      if (pinned.size() > count) {
        ABSL_ASSIGN_OR_RETURN(frozen, FreezeOnSlots(prototype, methods, weights, pinned));
      }
      return PlanScript(std::move(frozen), methods, weights.layout());
    });
  };
  if (auto blueprint = plan({}); blueprint.ok()) return blueprint;

  // The weights' values may rule out the code that was in the way.
  std::set<size_t> all;
  while (all.size() < weights.layout().groups().size()) all.insert(all.size());
  return plan(std::move(all));
}

}  // namespace torchd
