#include "core/module/script/optimize.h"

#include <utility>

#include "c10/core/GradMode.h"

#include "core/base/status.h"
#include "core/module/graph/freeze.h"
#include "core/module/graph/packed_nodes.h"
#include "core/module/graph/packing.h"

namespace torchd {

absl::StatusOr<OptimizedScript> OptimizeScript(std::span<const ScriptMethod> methods,
                                               const c10::IValue& module, Precision precision) {
  const c10::NoGradGuard no_grad;
  std::vector<FrozenMethod> frozen(methods.size());
  for (size_t i = 0; i < methods.size(); ++i) {
    if (!methods[i].is_self_contained()) return Unimplemented("it has hooks, or calls autograd");
    ABSL_RETURN_IF_ERROR(frozen[i].Freeze(methods[i].function(), module));
  }
  OptimizedScript result;
  for (const std::shared_ptr<const PackedLayer>& layer : PackLayers(frozen, precision)) {
    ++result.packed_layers;
    result.weight_bytes += layer->bytes();
  }
  if (result.packed_layers == 0)
    return Unimplemented(
        "it has no F32 linear layer or convolution to pack, or none that can safely be");
  std::vector<c10::IValue> states;
  for (size_t i = 0; i < methods.size(); ++i) {
    states.push_back(frozen[i].TakeState(i));
    UseOwnOperators(*frozen[i].graph());
    result.methods.push_back(methods[i].WithCode(frozen[i].graph()));
  }
  result.state = c10::ivalue::Tuple::create(std::move(states));
  StorageSet storages;
  AddStorages(result.state, storages);
  for (const c10::StorageImpl* storage : storages) result.weight_bytes += storage->nbytes();
  return result;
}

}  // namespace torchd
