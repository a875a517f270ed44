// A TorchScript module's parameters and buffers. Internal to core/module.
#pragma once

#include <vector>

#include "ATen/core/ivalue.h"

#include "core/module/state_layout.h"

namespace torchd {

std::vector<StateLayout::Entry> ScriptStateOf(const c10::ivalue::Object& module, bool recursive);

// Why no checkpoint could reach the module's weights; empty if one can.
std::string WhyFixed(const c10::ivalue::Object& module);

// Constructs a StateLayout, and records WhyFixed in it. May throw.
StateLayout LayOutScriptState(const c10::ivalue::Object& prototype, StateDict& own_weights);

}  // namespace torchd
