#include "core/module/script/script_state.h"

#include <string>
#include <utility>

#include "ATen/core/class_type.h"
#include "absl/strings/str_cat.h"

#include "core/base/text.h"
#include "core/module/script/object_clone.h"

namespace torchd {
namespace {

struct State {
  std::vector<StateLayout::Entry> entries;
  std::string packed;  // the name of an attribute that holds opaque packed weights
};

void Collect(const c10::ivalue::Object& object, const std::string& prefix, bool recursive,
             State& state) {
  const c10::ClassTypePtr type = object.type();
  for (size_t slot = 0; slot < object.slots().size(); ++slot) {
    const c10::IValue& value = object.getSlot(slot);
    const std::string name = prefix + type->getAttributeName(slot);
    if (value.isTensor() && value.toTensor().defined() &&
        (type->is_parameter(slot) || type->is_buffer(slot))) {
      state.entries.push_back({name, value.toTensor(), type->is_parameter(slot)});
    } else if (value.isModule() && recursive) {
      Collect(value.toObjectRef(), name + ".", recursive, state);
    } else if (IsPackedWeights(value)) {
      state.packed = name;
    }
  }
}

}  // namespace

std::vector<StateLayout::Entry> ScriptStateOf(const c10::ivalue::Object& module, bool recursive) {
  State state;
  Collect(module, "", recursive, state);
  return std::move(state.entries);
}

std::string WhyFixed(const c10::ivalue::Object& module) {
  State state;
  Collect(module, "", /*recursive=*/true, state);
  if (!state.packed.empty())
    return absl::StrCat(Quote(state.packed), " holds packed weights, as quantized modules do");
  return module.type()->hasAttribute("training")
             ? ""
             : "it is frozen, so its weights are constants in its code";
}

StateLayout LayOutScriptState(const c10::ivalue::Object& prototype, StateDict& own_weights) {
  StateLayout layout(ScriptStateOf(prototype, /*recursive=*/true), &own_weights);
  if (std::string reason = WhyFixed(prototype); !reason.empty())
    layout.MarkFixed(std::move(reason));
  return layout;
}

}  // namespace torchd
